"""The record of a job: the ledger that it resumes from, and the ledger's mirror in MLflow."""
