"""The ledgers' copy of the registry, which mends a store that has lost a model or a version's files."""

import json
import time
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

from freqdiff.errors import FreqdiffError
from freqdiff.files import read_stamped, stamp, write_json
from freqdiff.noise.families import White
from freqdiff.noise.forms import FORMAT as OPERATOR_FORMAT
from freqdiff.noise.forms import OPERATOR_FILE, operator_json
from freqdiff.tracking.ledger import Ledger, size_in
from freqdiff.tracking.store import Store, linked_to, unless_missing

if TYPE_CHECKING:
    from freqdiff.tracking.mirror import Mirror

FORMAT, FILE = ("registry", 1), "registry.json"
ORIGIN_TAG, TESTS_TAG, DISPLACED_TAG = "freqdiff.origin", "freqdiff.tests", "freqdiff.displaced_version"
HOST_TAG = "freqdiff.files_in_run"  # MLflow cannot change a version's source, even once that run is gone
WHITE_VERSION = "1"


@dataclass(frozen=True)
class Version:
    number: int
    tags: dict[str, str]
    description: str
    files: dict[str, str]  # in base64

    def contents(self) -> dict[str, bytes]:
        return {name: b64decode(text) for name, text in self.files.items()}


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
        content = read_stamped(path, *FORMAT)
        return cls(versions=[Version(**version) for version in content.pop("versions")], **content)

    @classmethod
    def latest(cls, store: Store, name: str) -> Self | None:
        """The model as the last search left it, with the versions that any search kept."""
        paths = [folder / FILE for folder in store.searches() if (folder / FILE).exists()]
        backups = sorted((b for b in map(cls.read, paths) if b.name == name), key=lambda b: b.time)
        if not backups:
            return None
        versions = {version.tags[ORIGIN_TAG]: version for backup in backups for version in backup.versions}
        return replace(backups[-1], versions=sorted(versions.values(), key=lambda v: v.number))


def back_up(mirror: "Mirror", name: str) -> None:
    client, ledger = mirror.client, mirror.ledger
    model, versions = client.get_registered_model(name), versions_of(client, name)
    aliases = {alias: int(number) for alias, number in model.aliases.items()}
    own = [
        v
        for v in versions
        if v.tags.get("search") == ledger.folder.name or int(v.version) in aliases.values()
    ]
    needed = {str(v.version) for v in own} | {v.tags.get(DISPLACED_TAG, WHITE_VERSION) for v in own}
    kept = [
        Version(int(v.version), _lasting(v.tags), v.description or "", _encoded(download_files(client, v)))
        for v in versions
        if str(v.version) in needed
    ]
    backup = Backup(name, dict(model.tags), model.description or "", aliases, kept, time.time())
    write_json(ledger.folder / FILE, stamp(*FORMAT, asdict(backup)))


def restore(mirror: "Mirror", name: str, store: Store) -> None:
    """Mend the model in `mirror` from the ledgers of `store`. Files whose run is gone move to its own."""
    client, backup = mirror.client, Backup.latest(store, name)
    model = unless_missing(client.get_registered_model, name)
    # A model that has aliases is the authority on them: users and other homes may have moved them since.
    if backup and not (model and model.aliases):
        _register_again(mirror, backup, model or client.create_registered_model(name, backup.tags))
    for version in versions_of(client, name):
        present = _sizes(client, version)
        files = kept_files(version, store, backup) if backup or OPERATOR_FILE not in present else {}
        if any(present.get(file) != len(content) for file, content in files.items()):
            _upload(mirror, version, files)


def versions_of(client: Any, name: str) -> list[Any]:
    found = client.search_model_versions(f"name = '{name}'")
    return sorted((v for v in found if ORIGIN_TAG in v.tags), key=lambda version: int(version.version))


def host_of(version: Any) -> str:
    """The run whose artifacts hold its files."""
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
    """A version's files from a backup. A ledger that has none still has the operator, in its runs."""
    tags = version.tags
    for kept in backup.versions if backup else []:
        if kept.tags[ORIGIN_TAG] == tags[ORIGIN_TAG]:
            return kept.contents()
    for folder in store.searches():
        if folder.name == tags["search"]:
            ledger = Ledger.read(folder)
            if operator := ({"white": White()} | ledger.operators()).get(tags["operator"]):
                operator = operator.fixed_at(size) if (size := size_in(ledger.identity)) else operator
                return {OPERATOR_FILE: json.dumps(stamp(*OPERATOR_FORMAT, operator_json(operator))).encode()}
    return {}


def create_version(client: Any, name: str, number: int, run_id: str, tags: Any, description: str) -> str:
    """As version `number` if that is still free, so that `models:/NAME/3` names what it always did."""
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
    tests = json.loads(backup.tags.get(TESTS_TAG, "{}")) | json.loads(model.tags.get(TESTS_TAG, "{}"))
    for key, value in (backup.tags | {TESTS_TAG: json.dumps(tests)}).items():
        client.set_registered_model_tag(name, key, value)
    client.update_registered_model(name, linked_to(run_id, backup.description))
    for alias, number in sorted(backup.aliases.items()):
        client.set_registered_model_alias(name, alias, numbers[number])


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
