"""Using a saved model: its settings, the code that it may run, and the images that it fits."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from freqdiff.data.dataset import Dataset
from freqdiff.errors import InputError
from freqdiff.files import atomically, cache_dir, digest
from freqdiff.settings.presets import flatten, override
from freqdiff.settings.sections import Settings
from freqdiff.terminal import console
from freqdiff.training.model import MODEL_FILE, NETWORK_FILE, Model, read_about
from freqdiff.user_code import UserFunction

FIXED_BY_TRAINING = "network.", "own.", "recipe", "band.corrupt", "band.omit", "data.labels"
ORIGIN_FILE = "origin.txt"


def saved_settings(folder: Path, changes: Mapping[str, Any], trains: bool = False) -> Settings:
    """Return a model's settings, and refuse `changes` to those that its training fixed.

    The model's `own.network` is replaced by a file that the user has named, now or earlier.
    """
    settings = Settings.checked(read_about(folder).get("settings"), str(folder / MODEL_FILE))
    if stored := settings.own.network:
        named = override(settings, changes).own.network if changes.get("own.network") else None
        settings = override(settings, {"own.network": _trusted_network(folder, stored, named)})
    fixed = FIXED_BY_TRAINING if trains else (*FIXED_BY_TRAINING, "train.")
    before, after = (flatten(s.model_dump()) for s in (settings, override(settings, changes)))
    for key in before:
        if key.startswith(fixed) and before[key] != after[key]:
            raise InputError(f"{key} was fixed when the model was trained: leave it out.")
    return settings


def trust(code: UserFunction) -> None:
    """Note that the user has named this very source, so that models that were built by it may run it."""
    entry = _entry_of(code)
    with suppress(OSError):  # Without a cache, the user has to name the file each time.
        for name, content in (code.path.name, code.code), (ORIGIN_FILE, bytes(code.path)):
            with atomically(entry / name) as scratch:
                scratch.write_bytes(content)


def _entry_of(code: UserFunction) -> Path:
    return cache_dir() / "networks" / digest(code.code.hex(), code.name)


def _trusted_network(folder: Path, stored: str, named: str | None) -> str:
    """Return the function to build a model's network with. The model's own copy only identifies it."""
    shipped = f"{folder / NETWORK_FILE}:{stored.rpartition(':')[2]}"
    if named:
        trust(code := UserFunction.read(named))
        with suppress(InputError):
            if UserFunction.read(shipped).code != code.code:
                console.print(f"{code.path} differs from {folder / NETWORK_FILE}, which trained this model.")
        return named
    wanted = UserFunction.read(shipped)
    with suppress(OSError):
        origin = Path((_entry_of(wanted) / ORIGIN_FILE).read_bytes().decode(errors="surrogateescape"))
        # The original comes first, since it may import the files beside it.
        for path in origin, _entry_of(wanted) / origin.name:
            if path.is_file() and path.read_bytes() == wanted.code:
                return f"{path}:{wanted.name}"
    raise InputError(
        f"this model's network is code that you have not run here: read {wanted.path}, "
        f"and if you trust it, pass --network {shipped}."
    )


def refuse_scoring_code(folder: Path, settings: Settings, changes: Mapping[str, Any]) -> None:
    """Refuse a scoring function that may have been shipped with the model, as it is untrusted code.

    A function runs without being named again only if it is stored by an absolute path outside the model.
    """
    function = settings.eval.own_function
    if not function or ("eval.decoder" if settings.eval.pretrained else "eval.extractor") in changes:
        return
    stored = read_about(folder)["settings"].get("eval", {}).values()
    if function not in stored or Path(function).is_relative_to(folder.resolve()):
        raise InputError(
            f"this model asks to be scored by {function}: if you trust that file, name it with --set."
        )


def require_fit(model: Model, dataset: Dataset) -> None:
    drawn, real = tuple(model.process.spectrum.mean.shape), dataset.test.shape[1:]
    if drawn != real:
        raise InputError(f"the model draws {drawn} images, but the data's are {real}: check data.size.")
    if (model.units is None) != (dataset.units is None):
        raise InputError("of the model and the data, one is of pictures and one of values: check data.kind.")


def trainings(folder: Path) -> list[dict[str, Any]]:
    """Return the images, operator and steps of each training that led to a model, the first one first."""
    about = read_about(folder)
    protocol = about["protocol"]
    last = {"data": protocol["data"], "operator": about["operator"], "steps": protocol["train"]["steps"]}
    return [*about.get("earlier", []), last]


def held_out(folder: Path, dataset: Dataset) -> bool | None:
    """Return whether a model has never seen the set's validation and test images, or None if it may have."""
    on_this_set = [training["data"]["fingerprint"] == dataset.fingerprint for training in trainings(folder)]
    if read_about(folder)["protocol"]["train"].get("all_images"):
        if any(on_this_set):
            return False
    elif all(on_this_set):
        return True
    console.print("This is not the very set that the model trained on, so it may have seen test images.")
    return None
