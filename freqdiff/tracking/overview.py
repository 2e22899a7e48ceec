"""The first screens of a job in MLflow: its own page, its rankings, and its experiment's description."""

import json
from collections.abc import Mapping
from typing import Any, get_args

from freqdiff.files import digest
from freqdiff.report import words
from freqdiff.report.page import PAGE_FILE
from freqdiff.tracking import descriptions, views
from freqdiff.tracking.descriptions import Progress, keeping_notes, links_line, with_loading_line
from freqdiff.tracking.ledger import LEDGER_FILE, NOTE_TAG, Ledger
from freqdiff.tracking.registry import BACKUP_FILE, BEST, CHOSEN_TAG, ORIGIN_TAG, Backup, versions_of
from freqdiff.tracking.rows import metric_name
from freqdiff.tracking.store import Store
from freqdiff.tracking.unfinished import FAILURE_FILE, NO_VERDICT
from freqdiff.training.records import Role

# These hold digests of the text that was last written, and of the store's address in it.
WRITTEN_TAG, ADDRESS_TAG = "freqdiff.described", "freqdiff.address"


def address_digest(store: Store) -> str:
    return digest(words.loading_text("", store.address))[:16]


class Overview:
    def __init__(self, client: Any, store: Store, ledger: Ledger, experiment_id: str, run_id: str) -> None:
        self.client, self.store, self.ledger = client, store, ledger
        self.experiment_id, self.run_id = experiment_id, run_id
        self._rankings: dict[Role, str] = {}  # the route to each role's saved view

    def renew(self, state: str, progress: Progress | None, tags: Mapping[str, str]) -> dict[str, str]:
        """Describe the experiment, and return the tags that describe the parent run, which has `tags` now.

        Nothing is written unless there is news, so that a user's edit of the text lasts until then.
        """
        model, (headline, rest) = self._model(), descriptions.result_of(self.ledger)
        now, routes = descriptions.state_line(self.ledger, state, progress), self._routes(state, model)
        address = address_digest(self.store)
        if (
            edition := digest(now, headline, rest, routes, self.ledger.summary.edition, address)[:16]
        ) == tags.get(WRITTEN_TAG):
            return {}

        def answer(model_uri: str) -> str:
            decision = with_loading_line(headline, model_uri, self.store.address) if model else headline
            return "\n".join(filter(None, [now, decision]))

        own_page = {self.ledger.folder.name: views.run_route(self.experiment_id, self.run_id)}
        self._lead(f"{answer(f'models:/{model}@{BEST}')}\n{links_line(own_page | routes)}", bool(model))
        ours = f"{answer(self._chosen_uri(model))}\n{links_line(routes)}\n\n{rest}"
        return {
            NOTE_TAG: keeping_notes(ours, self._present_note()),
            WRITTEN_TAG: edition,
            ADDRESS_TAG: address,
        }

    def _model(self) -> str:
        """Return the name of the registered model that holds the search's decision, if there is one."""
        if not (self.ledger.summary.edition and (path := self.ledger.folder / BACKUP_FILE).exists()):
            return ""
        return backup.name if (backup := Backup.read(path)).aliases else ""

    def _chosen_uri(self, model: str) -> str:
        """Return the URI of the version that the search chose, since a later search may move `best`."""
        origin = self.ledger.summary.tags.get(CHOSEN_TAG)
        chosen = (
            v for v in (versions_of(self.client, model) if model else []) if v.tags[ORIGIN_TAG] == origin
        )
        return next((f"models:/{model}/{version.version}" for version in chosen), f"models:/{model}@{BEST}")

    def _routes(self, state: str, model: str) -> dict[str, str]:
        for role in get_args(Role):
            if role not in self._rankings and (runs := self.ledger.of_role(role)):
                self._rankings[role] = self._save_ranking(role, runs[0].split)
        routes = {
            title: self._rankings[role] for role, title in views.ROLE_TITLES.items() if role in self._rankings
        }
        if state == "failed":
            routes["Report of what ran"] = views.run_route(self.experiment_id, self.run_id, FAILURE_FILE)
        if (self.ledger.report / PAGE_FILE).exists():
            routes["Report"] = views.run_route(self.experiment_id, self.run_id, PAGE_FILE)
        if model:
            routes["Registered model"] = views.model_route(model)
        return routes | {"All runs": views.view_route(self.experiment_id, views.ALL_RUNS)}

    def _save_ranking(self, role: Role, split: str) -> str:
        ledger, key = self.ledger, f"{self.ledger.id[:12]}-{role}"
        title = f"{ledger.folder.name}: {views.ROLE_TITLES[role].lower()}"
        view = views.ranking(title, ledger.id, role, metric_name(split, ledger.metric))
        self.client.set_experiment_tag(self.experiment_id, views.VIEW_PREFIX + key, view)
        return views.view_route(self.experiment_id, key)

    def _lead(self, text: str, is_decided: bool) -> None:
        """Open the experiment on this job, unless another has a better claim."""
        ledger, tags = self.ledger, self.client.get_experiment(self.experiment_id).tags
        page = ledger.report / PAGE_FILE
        ours = views.Leader(
            rank=2 if is_decided else int(ledger.is_search),
            changed=(page if page.exists() else ledger.folder / LEDGER_FILE).stat().st_mtime,
            id=ledger.id,
            name=ledger.folder.name,
            route=next(iter(self._rankings.values()), views.run_route(self.experiment_id, self.run_id)),
        )
        if not (leader := views.Leader.of(tags)) or leader.id == ours.id or leader < ours:
            self.client.set_experiment_tag(
                self.experiment_id, NOTE_TAG, keeping_notes(text, tags.get(NOTE_TAG, ""))
            )
            self.client.set_experiment_tag(self.experiment_id, views.LEADER_TAG, json.dumps(vars(ours)))

    def _present_note(self) -> str:
        """Return the parent run's description, unless it is just what an earlier release wrote."""
        note = self.client.get_run(self.run_id).data.tags.get(NOTE_TAG, "")
        earlier = NO_VERDICT, descriptions.without_pictures(self.ledger.summary.tags.get(NOTE_TAG, ""))
        return "" if descriptions.without_pictures(note) in earlier else note
