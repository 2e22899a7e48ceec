"""MLflow stores absolute paths to its files, so a home that was moved needs them written again."""

import sqlite3
from contextlib import closing
from pathlib import Path

BESIDE_TAG = "freqdiff.artifacts_beside_database"


def point_artifacts_at(root: str, database: Path) -> None:
    """For the experiments that we made, and no others."""
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        moved = connection.execute(
            "SELECT experiment_id, artifact_location FROM experiments "
            "JOIN experiment_tags USING (experiment_id) WHERE key = ? AND artifact_location != ?",
            (BESIDE_TAG, root),
        )
        for experiment, old in moved.fetchall():
            connection.execute(
                "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", (root, experiment)
            )
            connection.execute(
                "UPDATE runs SET artifact_uri = ? || substr(artifact_uri, ?) WHERE experiment_id = ?",
                (root, len(old) + 1, experiment),
            )
