"""Which reader a `data.path` needs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from netfl.data import cifar, idx, leaf
from netfl.data.libsvm import is_libsvm
from netfl.data.reading import suffix_of
from netfl.errors import InputError, blame

Format = Literal["CSV", "NPZ", "LEAF", "LIBSVM", "CIFAR", "IDX", "image"]
_BY_SUFFIX: dict[str, Format] = {
    **{".csv": "CSV", ".tsv": "CSV", ".npz": "NPZ", ".json": "LEAF", ".tar": "CIFAR"},
    **{".libsvm": "LIBSVM", ".svm": "LIBSVM", ".svmlight": "LIBSVM"},
}
_ADVICE = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".parquet", ".arff"), "save it as CSV"),
    **dict.fromkeys((".npy", ".mat", ".h5", ".hdf5"), "save the features and labels with numpy.savez(path, x=x, y=y)"),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth"), "loading a pickle runs code, so pass the data from Python"),
    ".zip": "unpack it",
    ".bin": "name the folder that holds it",
}


def format_of(paths: Sequence[Path]) -> Format:
    """Of the training data, and of the test data if they stand apart."""
    first, *others = map(_format, paths)
    if others and others[0] != first:
        raise InputError(f"{paths[0]} holds {first} data, but data.test_path holds {others[0]} data")
    return first


def _format(path: Path) -> Format:
    with blame(path):
        if path.is_dir():
            if idx.files_in(path):
                return "IDX"
            if cifar.files_in(path) or (path / "data_batch_1").exists():
                return "CIFAR"
            return "LEAF" if leaf.files_in(path)[0] and not _has_images(path) else "image"
        if not path.is_file():
            raise InputError("is not a folder or a file")
        one_of_a_folder = _ADVICE[".bin"] if "ubyte" in path.name else None
        if advice := _ADVICE.get(suffix_of(path), one_of_a_folder):
            raise InputError(f"cannot be read as it is; {advice}")
    return _BY_SUFFIX.get(suffix_of(path)) or ("LIBSVM" if is_libsvm(path) else "CSV")


def _has_images(folder: Path) -> bool:
    """A folder of images may come with a JSON file that describes it."""
    from netfl.data.images import SUFFIXES

    return any(path.suffix.lower() in SUFFIXES for depth in ("*/*", "*/*/*") for path in folder.glob(depth))
