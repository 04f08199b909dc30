"""The Prefect adapter: it runs the functions of `trailvec.pipeline` as flows, and their stages as tasks."""
