"""The `predict` command: streams media files through a detector and a ranker into outputs."""
