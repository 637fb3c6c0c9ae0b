"""The budget: counting batches and steps, and ending the run on the last one."""
