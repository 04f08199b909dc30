"""The script that trains LightGBM in a child process. `lightgbm_client` runs it.

LightGBM, scikit-learn and faiss each bring an OpenMP runtime, and two in one process crash on macOS. Any
process may load faiss to query an indexed model, so no other process imports LightGBM.

Messages are pickles. stdin carries (parameters, dataset arguments, round count), and stdout the model's text
last. Under the objective "custom", each round first sends the scores and receives their derivatives.
"""

import os
import pickle
import sys
from typing import IO, Any


def send_message(stream: IO[bytes], message: object) -> None:
    """Write `message` to `stream` as a pickle, and flush it."""
    pickle.dump(message, stream, protocol=5)  # Protocol 5 writes arrays without copying them.
    stream.flush()


def run_worker() -> None:
    """Train a model for each request of the parent process, until stdin closes."""
    output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # LightGBM logs to stdout.
    # LightGBM imports these if it can, which takes most of its start-up time. Training needs neither.
    sys.modules.update(sklearn=None, pandas=None)  # type: ignore[call-overload]
    import lightgbm

    def request_derivatives(scores: Any, _: Any) -> Any:
        send_message(output, scores)
        return pickle.load(sys.stdin.buffer)

    def train_model(parameters: dict[str, Any], dataset_arguments: dict[str, Any], round_count: int) -> str:
        if parameters["objective"] == "custom":
            parameters["objective"] = request_derivatives
        booster = lightgbm.train(parameters, lightgbm.Dataset(**dataset_arguments), round_count)
        return booster.model_to_string()

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        send_message(output, train_model(*pickle.load(sys.stdin.buffer)))


if __name__ == "__main__":
    run_worker()
