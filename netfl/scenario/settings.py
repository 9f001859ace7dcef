"""The base of every table in a scenario. A component's settings class lives beside its code."""

import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    model_serializer,
    model_validator,
)

from netfl.errors import InputError, hint

T = TypeVar("T")
MOST = 10**9
LONGEST_NAME = 80
Count = Annotated[int, Field(ge=1, le=MOST)]
Whole = Annotated[int, Field(ge=0, le=MOST)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    """A table of a scenario. The docstring under each field is its line in the manual."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )
    alternatives: ClassVar[tuple[str, ...]] = ()  # at most one of these keys is given; an override clears the others

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            raise InputError(f"must be a table, not {reprlib.repr(table)}")
        given = {}
        for key, value in table.items():
            field = cls.model_fields.get(key)
            if field is None:
                owner = f" for {table['kind']}" if "kind" in table and "kind" in cls.model_fields else ""
                raise InputError(f"unknown key{owner}; {hint(key, cls.model_fields)}", key)
            if isinstance(value, str) and _is_word(field.annotation):
                value = value.strip().lower()
            # TOML has no null, and a variant must be able to take back a deadline.
            if not (field.default is None and value in (None, "none")):
                given[key] = value
        if len(chosen := [key for key in cls.alternatives if key in given]) > 1:
            raise InputError(f"give only one of {' and '.join(chosen)}")
        return given

    @classmethod
    def superseded(cls, base: dict[str, Any], override: dict[str, Any]) -> set[str]:
        """The keys of an earlier table that an override makes meaningless."""
        return (
            set(cls.alternatives) if any(override.get(key) not in (None, "none") for key in cls.alternatives) else set()
        )

    def refuse(self, *keys: str, because: str) -> None:
        """A setting that would be ignored is an error."""
        for key in keys:
            if key in self.model_fields_set:
                raise InputError(f"has no effect {because}", key)

    @property
    def unused(self) -> set[str]:
        """Keys that its other keys make meaningless. They are not written out, since reading would refuse them."""
        return set()

    @model_serializer(mode="wrap")
    def _without_unused(self, write: Callable[["Settings"], dict[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in write(self).items() if key not in self.unused}

    def as_table(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


def _is_word(annotation: Any) -> bool:
    return any(get_origin(option) is Literal for option in (annotation, *get_args(annotation)))


class Kinds:
    """Marks a field whose table is one of several classes, named by its `kind`."""

    def __init__(self, *classes: type[Settings], default: str | None = None, key: str = "kind") -> None:
        self.classes = {cls.model_fields[key].default: cls for cls in classes}
        self.default, self.key = default, key

    def spelt_out(self, table: Any) -> Any:
        """`"iid"` is short for `{ kind = "iid" }`."""
        return {self.key: table} if isinstance(table, str) and table != "none" else table

    def read(self, table: Any) -> Settings:
        if not isinstance(table := self.spelt_out(table), dict):
            raise InputError(f"must be a table with a {self.key}, not {reprlib.repr(table)}")
        if (given := table.get(self.key, self.default)) is None:
            raise InputError(f"is required; choose from {', '.join(self.classes)}", self.key)
        if (name := str(given).strip().lower()) not in self.classes:
            raise InputError(f"{reprlib.repr(given)} is unknown; {hint(name, self.classes)}", self.key)
        return self.classes[name].model_validate(table | {self.key: name})

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return handler.generate_schema(Annotated[Any, PlainValidator(self.read), PlainSerializer(Settings.as_table)])


Shape = Kinds | type[Settings]


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Node = Annotated[str, BeforeValidator(_as_text)]  # a network node's id or label
OneOrMore = Annotated[list[T], Field(min_length=1), BeforeValidator(_as_list)]


def check_name(name: str, key: str) -> None:
    """Names go into tables and folder names. Starting with a letter or digit, one cannot be a formula or a `..`."""
    if not (name[:1].isalnum() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise InputError(
            f"{reprlib.repr(name)} must start with a letter or digit and fit {LONGEST_NAME} characters", key
        )


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Turn pydantic's report into its first problem, under its dotted key."""
    try:
        yield
    except ValidationError as report:
        first = report.errors()[0]
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        cause = first.get("ctx", {}).get("error")
        if isinstance(cause, InputError):
            raise InputError(cause.problem, f"{key}.{cause.key}".strip(".")) from None
        if first["type"] == "missing":
            raise InputError("is required", key[1:]) from None
        wanted = first["msg"].replace("Input should", "must").replace("dictionary", "table")
        raise InputError(f"{wanted}, not {reprlib.repr(first['input'])}", key[1:]) from None
