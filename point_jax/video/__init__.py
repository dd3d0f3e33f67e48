"""Ranks the people of a video, by fusing an image ranker's scores with their motion."""
