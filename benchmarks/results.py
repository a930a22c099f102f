"""Results are appended to a file as lines of JSON, so that a run that is cut short keeps all that it has measured."""

import json


def append_result(path, result):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(result) + "\n")
