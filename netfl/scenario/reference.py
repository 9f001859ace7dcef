"""`netfl list` and the manual's page of keys, both made from the settings classes."""

import inspect
import json
import math
from collections.abc import Iterator
from typing import Any, get_args

from netfl.data.sources import Data
from netfl.devices.presets import PRESETS
from netfl.network.traces import Traced
from netfl.scenario.distributions import DISTRIBUTIONS
from netfl.scenario.examples import examples
from netfl.scenario.reading import StudyKeys
from netfl.scenario.schema import shapes
from netfl.scenario.settings import Kinds, Settings
from netfl.scenario.tune import Tune

_TAGS = ("kind", "dist")


def _all_shapes() -> dict[str, Any]:
    return {"tune": Tune, **shapes(), "traces": Traced, "distributions": Kinds(*DISTRIBUTIONS, key="dist")}


def _about(cls: type[Settings]) -> str:
    return " ".join(inspect.cleandoc(cls.__doc__ or "").split())


def catalogue() -> str:
    lines = ["data.name", "  " + ", ".join(get_args(get_args(Data.model_fields["name"].annotation)[0]))]
    lines += ["", "devices.*.preset", "  " + ", ".join(PRESETS)]
    lines += ["", "examples, for netfl init", "  " + ", ".join(examples())]
    for path, shape in _all_shapes().items():
        if isinstance(shape, Kinds):
            lines += ["", path]
            for kind, cls in shape.classes.items():
                lines.append(f"  {kind:<18}{_about(cls).replace('`', '')}")
                if keys := [key for key in cls.model_fields if key not in _TAGS]:
                    lines.append(f"{'':<20}keys: {', '.join(keys)}")
    return "\n".join(lines)


def page() -> str:
    lines = [
        "# Scenario keys",
        "",
        "`make docs` writes this page from the code. [Scenarios](scenarios.md) explains units, variants and sweeps.",
        "",
        "## Top level",
        *_section(StudyKeys),
    ]
    for path, shape in _all_shapes().items():
        lines += ["", f"## {path.replace('*', 'NAME')}"]
        if not isinstance(shape, Kinds):
            lines += _section(shape)
            continue
        for kind, cls in shape.classes.items():
            lines += ["", f'### `{shape.key} = "{kind}"`{" (default)" * (kind == shape.default)}', *_section(cls)]
    return "\n".join(lines)


def _section(cls: type[Settings]) -> Iterator[str]:
    yield from ("", _about(cls))
    fields = {key: field for key, field in cls.model_fields.items() if key not in _TAGS}
    if fields:
        yield from ("", "| Key | Default | Meaning |", "|---|---|---|")
    for key, field in fields.items():
        meaning = " ".join((field.description or "").split()).replace("|", "\\|")
        yield f"| `{key}` | {'required' if field.is_required() else _shown(field.default)} | {meaning} |"


def _shown(default: Any) -> str:
    if default is None or default == {}:
        return ""
    if default == math.inf:
        return "unlimited"
    if isinstance(default, Settings) and not hasattr(default, "kind"):
        return "`{}`"
    return f"`{json.dumps(getattr(default, 'kind', default))}`"
