"""The model registry: finding an operator from a spec, file or URI, and backing models up to ledgers."""

import json
import re
import time
import warnings
from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from freqdiff.errors import FreqdiffError, InputError, unknown
from freqdiff.files import read_stamped, stamp, unstamped, write_json
from freqdiff.noise.families import FAMILIES, White
from freqdiff.noise.operator import Operator
from freqdiff.noise.serialization import (
    OPERATOR_FILE,
    OPERATOR_FORMAT,
    operator_from_json,
    operator_text,
    parse_operator,
    read_operator,
    require_known_class,
)
from freqdiff.settings.sections import with_scheduler_as_ddpm
from freqdiff.tracking.descriptions import with_loading_line
from freqdiff.tracking.ledger import Ledger, size_in
from freqdiff.tracking.store import Store, linked_to, unless_missing
from freqdiff.training.model import MODEL_FILE, read_about
from freqdiff.user_code import names_a_file

if TYPE_CHECKING:
    from freqdiff.tracking.mirror import Mirror


AnyOperator = Operator | str | Path
BEST, CANDIDATE = "best", "candidate"
MODEL_URI = re.compile(r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+))")

BACKUP_FORMAT, BACKUP_FILE = ("registry", 1), "registry.json"
ORIGIN_TAG, TESTS_TAG, DISPLACED_TAG = "freqdiff.origin", "freqdiff.tests", "freqdiff.displaced_version"
HOST_TAG = "freqdiff.files_in_run"  # MLflow cannot change a version's source, so this tag names the new run.
SAVED_TAG = "freqdiff.backed_up"  # a `Moment`, which travels with the backup to other machines
CHOSEN_TAG = "freqdiff.chosen"  # on a parent run: the origin of the version that its search chose
BASELINE, BASELINE_VERSION = "baseline", "1"  # the verdict tag and the number of a model's first version


class BestIsWhite(UserWarning):
    """No operator has beaten white noise under this protocol."""


def find_operator(given: AnyOperator, store: Store) -> Operator:
    if isinstance(given, Operator):
        require_known_class(given)
        return given
    if isinstance(given, str):
        if given.startswith("models:"):
            return _load_registered(given, store)
        if (
            given.partition(":")[0].strip() in FAMILIES
            or names_a_file(given)
            or not _looks_like_a_path(given)
        ):
            return parse_operator(given)
    path = Path(given).expanduser()
    if (path / MODEL_FILE).is_file():
        return _trained_under(read_operator(path / OPERATOR_FILE), read_about(path)["settings"])
    return read_operator(path / OPERATOR_FILE if path.is_dir() else path)


def operator_of(client: Any, version: Any, store: Store) -> Operator:
    """Return a version's operator, read from its artifacts or else from the ledgers."""
    with suppress(KeyError, ValueError):
        return _operator_in(download_files(client, version), version.tags)
    if OPERATOR_FILE not in (files := kept_files(version, store, Backup.latest(store, version.name))):
        raise FreqdiffError(
            f"{version.source}/{OPERATOR_FILE} is lost or damaged, and no ledger here holds it: run the "
            f"search {version.tags['search']} again, from the home that it ran in."
        )
    return _operator_in(files, version.tags)


def _looks_like_a_path(text: str) -> bool:
    return "/" in text or text.lower().endswith(".json") or Path(text).exists()


def _load_registered(uri: str, store: Store) -> Operator:
    if not (parts := MODEL_URI.fullmatch(uri)):
        raise InputError(f"{uri!r} is not a model URI: write models:/NAME@best, @candidate or /VERSION.")
    name, alias, number = parts.groups()
    operator = _from_store(store, name, alias, number) if store.exists else None
    if operator is None and (backup := Backup.latest(store, name)) and backup.aliases:
        wanted = _number(backup.aliases, alias, number)
        operator = next(
            (_operator_in(v.contents(), v.tags) for v in backup.versions if v.number == wanted), None
        )
    if operator is None:
        raise _no_such(uri, name, store)
    if alias == BEST and operator == White():
        message = f"{uri} is still white noise: no operator has beaten it under this protocol."
        warnings.warn(message, BestIsWhite, stacklevel=4)
    return operator


def _from_store(store: Store, name: str, alias: str | None, number: str | None) -> Operator | None:
    with store.reading() as client:
        if not (model := unless_missing(client.get_registered_model, name)) or not model.aliases:
            return None
        # The home of a store that was named by its URI is the database's folder.
        has_arrivals = store.arrivals() or Store.within(store.folder).arrivals()
        if has_arrivals and (backup := Backup.latest(store, name)) and backup.is_ahead_of(model):
            return None
        wanted = _number(model.aliases, alias, number)
        if not (version := unless_missing(client.get_model_version, name, str(wanted))):
            raise InputError(f"{name} has no version {wanted}.")
        return operator_of(client, version, store)


def _number(aliases: Mapping[str, Any], alias: str | None, number: str | None) -> int:
    if alias and alias not in aliases:
        raise unknown("alias", alias, aliases)
    return int(number or aliases[str(alias)])


def _no_such(uri: str, name: str, store: Store) -> InputError:
    with store.reading() as client:
        known = [model.name for model in client.search_registered_models()]
    if name in known:
        return InputError(f"{name} holds no operator yet: let its first search finish.")
    if known:
        return unknown("registered model", name, known)
    return InputError(f"no operator is registered here yet, so there is no {uri}: run a search first.")


def _operator_in(files: Mapping[str, bytes], tags: Mapping[str, str]) -> Operator:
    operator = operator_from_json(
        unstamped(json.loads(files[OPERATOR_FILE]), OPERATOR_FILE, *OPERATOR_FORMAT)
    )
    protocol = json.loads(tags["protocol"])
    if "recipe" not in protocol:  # The search used the user's own objective, which has no recipe.
        return operator
    return _trained_under(operator, protocol if "method" in protocol else with_scheduler_as_ddpm(protocol))


def _trained_under(operator: Operator, settings: Mapping[str, Any]) -> Operator:
    """Add the recipe and scheduler from `settings`. Operators saved before format 3 lack them."""
    return replace(operator, recipe=settings["recipe"], scheduler=settings.get("own", {}).get("scheduler"))


@dataclass(frozen=True)
class Version:
    number: int
    tags: dict[str, str]
    description: str
    files: dict[str, str]  # in base64

    def contents(self) -> dict[str, bytes]:
        return {name: b64decode(text) for name, text in self.files.items()}


class Moment(NamedTuple):
    """When a model was backed up. A machine that missed the last change of `best` sorts as earlier."""

    best_since: float = 0  # 0 for as long as the baseline has never lost `best`
    time: float = 0
    best: str = ""  # the origin of the version that holds `best`, unless that is the baseline

    @classmethod
    def of(cls, tags: Mapping[str, str]) -> Self:
        return cls(*json.loads(tags.get(SAVED_TAG, "[]")))

    def then(self, best: str) -> "Moment":
        now = max(time.time(), self.time + 0.001)  # This machine's clock may be behind the last one's.
        return Moment(self.best_since if best == self.best else now, now, best)


@dataclass(frozen=True)
class Backup:
    """A registered model as one search left it, with that search's versions and those that `best` needs."""

    name: str
    tags: dict[str, str]
    description: str
    aliases: dict[str, int]
    versions: list[Version]
    time: float

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_stamped(path, *BACKUP_FORMAT)
        return cls(versions=[Version(**version) for version in content.pop("versions")], **content)

    @classmethod
    def latest(cls, store: Store, name: str) -> Self | None:
        """Return the newest backup of a model, with the versions and tests from all of them, or None."""
        paths = [folder / BACKUP_FILE for folder in store.searches() if (folder / BACKUP_FILE).exists()]
        backups = sorted((b for b in map(cls.read, paths) if b.name == name), key=lambda b: b.order)
        if not backups:
            return None
        newest = next((backup for backup in backups[::-1] if backup.aliases), backups[-1])
        versions: dict[str, Version] = {}
        for version in (version for backup in [newest, *backups[::-1]] for version in backup.versions):
            # Machines that did not know of each other may have given one number to two versions.
            taken = {kept.number for kept in versions.values()}
            number = max(taken) + 1 if version.number in taken else version.number
            versions.setdefault(version.tags[ORIGIN_TAG], replace(version, number=number))
        tags = newest.tags | {TESTS_TAG: _all_tests(*(backup.tags for backup in backups))}
        return replace(newest, tags=tags, versions=sorted(versions.values(), key=lambda v: v.number))

    @property
    def order(self) -> tuple[Moment, float]:
        """Return a key that sorts later backups last. Those of earlier releases have only a time."""
        return Moment.of(self.tags), self.time

    def is_ahead_of(self, model: Any) -> bool:
        """Return whether this was made later than `model` knows of, which means on another machine."""
        return Moment.of(self.tags) > Moment.of(model.tags)


def back_up(mirror: "Mirror", name: str) -> None:
    client, ledger = mirror.client, mirror.ledger
    model, versions = client.get_registered_model(name), versions_of(client, name)
    aliases = {alias: int(number) for alias, number in model.aliases.items()}
    winners = {int(v.version): v.tags[ORIGIN_TAG] for v in versions if v.tags["verdict"] != BASELINE}
    moment = Moment.of(model.tags).then(winners.get(aliases.get(BEST, 0), ""))
    tags = model.tags | {SAVED_TAG: json.dumps(moment)}
    client.set_registered_model_tag(name, SAVED_TAG, tags[SAVED_TAG])
    own = [
        v
        for v in versions
        if v.tags.get("search") == ledger.folder.name or int(v.version) in aliases.values()
    ]
    needed = {str(v.version) for v in own} | {v.tags.get(DISPLACED_TAG, BASELINE_VERSION) for v in own}
    kept = [
        Version(int(v.version), _lasting(v.tags), v.description or "", _encoded(download_files(client, v)))
        for v in versions
        if str(v.version) in needed
    ]
    backup = Backup(name, tags, model.description or "", aliases, kept, moment.time)
    write_json(ledger.folder / BACKUP_FILE, stamp(*BACKUP_FORMAT, asdict(backup)))


def restore(mirror: "Mirror", name: str, store: Store) -> None:
    """Repair a registered model from the ledgers of `store`. Files of a lost run move to the parent run."""
    client, backup = mirror.client, Backup.latest(store, name)
    model = unless_missing(client.get_registered_model, name)
    # Only a later backup moves existing aliases, because users or other homes may have moved them since.
    if backup and (not (model and model.aliases) or (backup.aliases and backup.is_ahead_of(model))):
        _register_again(mirror, backup, model or client.create_registered_model(name))
    elif backup and (tests := _all_tests(backup.tags, model.tags)) != _all_tests(model.tags):
        client.set_registered_model_tag(name, TESTS_TAG, tests)
    for version in versions_of(client, name):
        present = _sizes(client, version)
        files = kept_files(version, store, backup) if backup or OPERATOR_FILE not in present else {}
        if any(present.get(file) != len(content) for file, content in files.items()):
            _upload(mirror, version, files)
    add_loading_lines(client, name, mirror.store)


def add_loading_lines(client: Any, name: str, store: Store) -> None:
    """Make the pages of a model and of its versions say how to load them from `store`."""
    if not (model := unless_missing(client.get_registered_model, name)):
        return
    for version in versions_of(client, name):
        text = with_loading_line(
            version.description or "", f"models:/{name}/{version.version}", store.address
        )
        if text != version.description:
            client.update_model_version(name, version.version, text)
        # Earlier releases did not write the tag by which the list of models shows the operator.
        if BEST not in model.tags and str(model.aliases.get(BEST)) == str(version.version):
            client.set_registered_model_tag(name, BEST, version.tags["operator"])
    text = with_loading_line(model.description or "", f"models:/{name}@{BEST}", store.address)
    if model.description and text != model.description:
        client.update_registered_model(name, text)


def versions_of(client: Any, name: str) -> list[Any]:
    found = client.search_model_versions(f"name = '{name}'")
    return sorted((v for v in found if ORIGIN_TAG in v.tags), key=lambda version: int(version.version))


def models_of(client: Any, ledger: Ledger) -> set[str]:
    """Return the names of the registered models in which a search has a version."""
    return {version.name for version in client.search_model_versions(f"tags.search = '{ledger.folder.name}'")}


def host_of(version: Any) -> str:
    """Return the id of the run whose artifacts hold the version's files."""
    return version.tags.get(HOST_TAG, version.run_id)


def folder_of(origin: str) -> str:
    return f"operators/{origin}"


def download_files(client: Any, version: Any) -> dict[str, bytes]:
    if not _sizes(client, version):
        return {}
    with TemporaryDirectory() as scratch:
        folder = client.download_artifacts(host_of(version), folder_of(version.tags[ORIGIN_TAG]), scratch)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def kept_files(version: Any, store: Store, backup: Backup | None) -> dict[str, bytes]:
    """Return a version's files from `backup`, or else only its operator, from its search's ledger."""
    tags = version.tags
    for kept in backup.versions if backup else []:
        if kept.tags[ORIGIN_TAG] == tags[ORIGIN_TAG]:
            return kept.contents()
    for folder in store.searches():
        if folder.name == tags["search"]:
            ledger = Ledger.read(folder)
            if operator := ({"white": White()} | ledger.operators()).get(tags["operator"]):
                operator = operator.fixed_at(size) if (size := size_in(ledger.identity)) else operator
                return {OPERATOR_FILE: operator_text(operator).encode()}
    return {}


def create_version(client: Any, name: str, number: int, run_id: str, tags: Any, description: str) -> str:
    """Create a version, as `number` if that is still free, so that `models:/NAME/3` keeps its meaning."""
    source = f"runs:/{run_id}/{folder_of(tags[ORIGIN_TAG])}"
    while True:
        version = client.create_model_version(
            name, source, run_id, _lasting(tags), description=linked_to(run_id, description)
        )
        if int(version.version) >= number:
            return str(version.version)
        client.delete_model_version(name, version.version)


def _register_again(mirror: "Mirror", backup: Backup, model: Any) -> None:
    client, name, run_id = mirror.client, backup.name, mirror.parent_id
    present = {version.tags[ORIGIN_TAG]: version.version for version in versions_of(client, name)}
    numbers = {
        kept.number: present.get(kept.tags[ORIGIN_TAG])
        or create_version(client, name, kept.number, run_id, kept.tags, kept.description)
        for kept in backup.versions
    }
    if missing := set(backup.aliases.values()) - numbers.keys():
        raise FreqdiffError(f"cannot restore {name}: its version {min(missing)} was not made by freqdiff.")
    client.update_registered_model(name, linked_to(run_id, backup.description))
    for alias, number in sorted(backup.aliases.items()):
        client.set_registered_model_alias(name, alias, numbers[number])
    tags = backup.tags | {TESTS_TAG: _all_tests(backup.tags, model.tags)}
    # The time goes last, so that an interrupted restore is made again.
    for key in sorted(tags, key=lambda key: key == SAVED_TAG):
        client.set_registered_model_tag(name, key, tags[key])


def _all_tests(*tags: Mapping[str, str]) -> str:
    """Return the tests that any of these models' tags lists, as the value of one tag."""
    lists = (json.loads(some.get(TESTS_TAG, "{}")) for some in tags)
    return json.dumps({test: number for tests in lists for test, number in tests.items()}, sort_keys=True)


def _upload(mirror: "Mirror", version: Any, files: Mapping[str, bytes]) -> None:
    client, name, host = mirror.client, version.name, host_of(version)
    if not mirror.is_active(host):
        gone, host = host, mirror.parent_id
        client.set_model_version_tag(name, version.version, HOST_TAG, host)
        client.update_model_version(name, version.version, linked_to(host, version.description or ""))
        shown = client.get_registered_model(name).description or ""
        client.update_registered_model(name, shown.replace(gone, host))
    mirror.log_files(host, files, folder_of(version.tags[ORIGIN_TAG]))


def _sizes(client: Any, version: Any) -> dict[str, int]:
    listed = unless_missing(client.list_artifacts, host_of(version), folder_of(version.tags[ORIGIN_TAG]))
    return {Path(file.path).name: file.file_size for file in listed or []}


def _lasting(tags: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in tags.items() if key != HOST_TAG}


def _encoded(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: b64encode(content).decode() for name, content in files.items()}
