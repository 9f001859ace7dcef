"""The user's own classes and functions: `"rule.py:MyRule"` in a scenario file, or the object itself from Python."""

import inspect
import marshal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler, PlainSerializer, PlainValidator, ValidationInfo

from netfl.errors import InputError, hint
from netfl.scenario.files import Files, read_text


@dataclass(frozen=True)
class Code:
    name: str  # what run.json says of it
    value: Any


def read_code(given: Any, info: ValidationInfo) -> Code:
    if isinstance(given, Code):
        return given
    if callable(given):
        return Code(describe(given), given)
    file, _, name = (part.strip() for part in str(given).rpartition(":"))
    if not (isinstance(given, str) and file.lower().endswith(".py") and name):
        raise InputError(f'must name a file and something in it, as in "mine.py:name", not {str(given)[:80]!r}')
    files: Files = info.context or Files(Path())
    module, siblings = files.read(_imported, file)
    for sibling in siblings:
        files.read(read_text, str(Path(file).parent / sibling))  # their text is part of a run's identity
    own = {key: value for key, value in vars(module).items() if callable(value) and not key.startswith("__")}
    if name not in own:
        raise InputError(f"{file} has no class or function {name!r}; {hint(name, own)}")
    return Code(f"{file}:{name}", own[name])


UserCode = Annotated[Code, PlainValidator(read_code), PlainSerializer(lambda code: code.name)]


class Named:
    """Marks a field that is one of these words, or the user's own function."""

    def __init__(self, *words: str) -> None:
        self.words = words

    def read(self, given: Any, info: ValidationInfo) -> str | Code:
        if not isinstance(given, str) or ".py" in given.lower():
            return read_code(given, info)
        if (word := given.strip().lower()) not in self.words:
            raise InputError(f"{given[:80]!r} is unknown; {hint(word, self.words)}")
        return word

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        writer = PlainSerializer(lambda value: getattr(value, "name", value))
        return handler.generate_schema(Annotated[Any, PlainValidator(self.read), writer])


def _imported(path: Path) -> tuple[ModuleType, list[Path]]:
    """Run a file as a module, and say which files beside it it imported. Nothing is cached, so an edit always
    counts."""
    text, folder = read_text(path), path.resolve().parent
    module = ModuleType(f"netfl_user_{sha256(text.encode()).hexdigest()[:16]}")
    module.__file__ = str(folder / path.name)
    sys.modules[module.__name__] = module  # pydantic and dataclasses look a class's module up there
    before, writes = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    try:
        with users_errors():
            exec(compile(text, module.__file__, "exec"), vars(module))
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = writes
        siblings = [
            Path(sys.modules.pop(name).__file__ or "").relative_to(folder)
            for name in sorted(sys.modules.keys() - before)
            if _lies_in(folder, name)
        ]
    return module, siblings


def _lies_in(folder: Path, name: str) -> bool:
    """As a file or package of that very folder, and not of a virtual environment inside it."""
    file, stem = vars(sys.modules[name]).get("__file__"), folder.joinpath(*name.split("."))
    return file in (f"{stem}.py", str(stem / "__init__.py"))


@contextmanager
def users_errors() -> Iterator[None]:
    """What the user's code raises while a study is being set up is bad input, with its place."""
    try:
        yield
    except InputError:
        raise
    except SyntaxError as error:
        raise InputError(f"line {error.lineno}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not {"netfl", "site-packages"} & set(Path(frame.filename).parts[:-1])]
        place = f" in {Path(theirs[-1].filename).name}, line {theirs[-1].lineno}" if theirs else ""
        raise InputError(f"raised {type(error).__name__}{place}: {str(error)[:200]}") from error


def describe(thing: Any) -> str:
    """Its name, and a hash that changes when it is edited."""
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__qualname__} #{sha256(b''.join(_sources(thing, set()))).hexdigest()[:12]}"


def _sources(thing: Any, seen: set[int]) -> Iterator[bytes]:
    """Byte code, which a notebook's functions have too, and the values and own functions that it refers to."""
    if isinstance(thing, bool | int | float | str | None):
        yield repr(thing).encode()
    elif id(thing) in seen:
        return
    elif isinstance(thing, list | tuple):
        seen.add(id(thing))
        yield from (part for item in thing for part in _sources(item, seen))
    elif inspect.iscode(thing):
        yield marshal.dumps((thing.co_code, thing.co_names), 2)
        yield from _sources(thing.co_consts, seen)
    elif inspect.isfunction(thing) and _is_users(thing):
        seen.add(id(thing))
        used = inspect.getclosurevars(thing)
        for part in (thing.__code__, thing.__defaults__, *used.nonlocals.values(), *used.globals.values()):
            yield from _sources(part, seen)
    elif inspect.isclass(thing) and _is_users(thing):
        seen.add(id(thing))
        members = [getattr(member, "fget", member) for _, member in sorted(vars(thing).items())]
        for part in (*thing.__bases__, *filter(inspect.isfunction, members)):
            yield from _sources(part, seen)
    elif callable(thing) and not hasattr(thing, "__qualname__"):  # a loss module, or a partial
        seen.add(id(thing))
        given = [getattr(thing, key, None) for key in ("func", "args")], sorted(getattr(thing, "keywords", {}).items())
        for part in (type(thing), *given, *getattr(thing, "__dict__", {}).values()):
            yield from _sources(part, seen)
    elif hasattr(thing, "tolist") and not inspect.isclass(thing):
        yield repr(thing.tolist()).encode()
    else:
        yield getattr(thing, "__qualname__", "").encode()


def _is_users(thing: Any) -> bool:
    package = (thing.__module__ or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package not in {"netfl", *sys.stdlib_module_names} and "site-packages" not in Path(file).parts
