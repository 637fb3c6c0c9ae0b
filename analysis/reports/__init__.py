"""From a run record to an answer: its digest, and each form in which that is shown."""
