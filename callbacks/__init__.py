"""The recorder and the measurements, written once for every framework.

Nothing here goes into a Trainer: these are the parts that an adapter drives. They are internal,
and docs/reference/architecture.md shows how they fit together.
"""
