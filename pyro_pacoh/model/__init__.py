"""From hyper-prior, prior and likelihood to the Pyro models of one task and of all tasks."""
