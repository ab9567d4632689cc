"""Views of the journal in MLflow and W&B."""
