"""Batch schedulers: writing, submitting and watching jobs, and surveying the nodes that run them.

`protocol` says what a scheduler must do, and `table` lists the schedulers. Code outside this package asks a
`Scheduler` what it can do, and never tests its name.
"""
