"""A web server whose workers share one copy of a model's weights, also after a restart.

ebbtide run -- gunicorn --workers 4 --chdir examples serve_model:app
curl http://127.0.0.1:8000
"""

import os
from collections.abc import Callable

import torch

import ebbtide

WIDTH = 4096


def build_model() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4)))


def read_weights() -> dict[str, torch.Tensor]:
    """Stands in for `torch.load`."""
    print(f"worker {os.getpid()} reads the weights", flush=True)
    return build_model().state_dict()


torch.set_num_threads(1)
with torch.device("meta"):
    model = build_model()
# Without `assign`, torch would copy the weights into the model's own.
model.load_state_dict(ebbtide.connect().get_or_put("weights", read_weights), assign=True)


def app(environ: dict[str, object], start_response: Callable[..., object]) -> list[bytes]:
    with torch.inference_mode():
        answer = model(torch.ones(WIDTH)).sum().item()
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [f"{answer} from worker {os.getpid()}\n".encode()]
