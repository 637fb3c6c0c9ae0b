"""`steptally report`: replays a run record into a `Digest`, and shows that in each format."""
