import modelkiln

DOIT_CONFIG = modelkiln.doit_config()


def task_modelkiln():
    yield from modelkiln.tasks(on_demand=True)
