"""The doit side: tasks, commands and the reporter."""
