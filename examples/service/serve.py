"""Serves pictures from a bundle over HTTP. Each request names its own model and LoRA.

python serve.py served --loras loras
curl -o cat.png localhost:8000 -d '{"prompt": "a cat", "lora": "ink", "seed": 1}'
"""

import argparse
import io
import json
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch

import modelkiln

MOST_BYTES, MOST_STEPS = 100_000, 150
DEFAULTS = {"prompt": "", "model": "default", "lora": "", "seed": 0, "steps": 20, "width": 512, "height": 512}


class Painter:
    def __init__(self, bundle: Path, loras: Path | None, sizes: list[str]) -> None:
        self._pipe, self._sizes = modelkiln.pipeline(bundle=bundle), sizes
        self._pipe.set_progress_bar_config(disable=True)
        self._loras = {file.stem: file for file in loras.glob("*.safetensors")} if loras else {}
        for name, file in self._loras.items():
            self._pipe.load_lora_weights(file, adapter_name=name)
        self._turn = threading.Lock()

    def draw(self, prompt: str, model: str, lora: str, seed: int, steps: int, width: int, height: int) -> bytes:
        if lora and lora not in self._loras:
            raise ValueError(f"There is no LoRA {lora!r}. Choose from: {', '.join(self._loras)}.")
        if f"{width}x{height}" not in self._sizes or not 0 < steps <= MOST_STEPS or not 0 <= seed < 2**63:
            raise ValueError(f"Ask for a size of {', '.join(self._sizes)}, 1 to {MOST_STEPS} steps and a seed from 0.")
        # The engines hold one set of weights, so a request keeps them from its first change to its last step.
        with self._turn:
            self._pipe.set_adapters([lora] if lora else [])
            self._pipe.set_weights(model)
            generator = torch.Generator().manual_seed(seed)
            result = self._pipe(prompt, height=height, width=width, num_inference_steps=steps, generator=generator)
        result.images[0].save(png := io.BytesIO(), "PNG")
        return png.getvalue()


def read_request(body: bytes) -> dict:
    asked = json.loads(body)
    if not isinstance(asked, dict) or any(
        name not in DEFAULTS or type(value) is not type(DEFAULTS[name]) for name, value in asked.items()
    ):
        raise ValueError(f"Send an object like {json.dumps(DEFAULTS)}.")
    return DEFAULTS | asked


class Handler(BaseHTTPRequestHandler):
    painter: Painter
    timeout = 30

    def do_POST(self) -> None:
        try:
            if not 0 <= (length := int(self.headers.get("Content-Length", 0))) <= MOST_BYTES:
                raise ValueError(f"Send at most {MOST_BYTES} bytes.")
            answer = HTTPStatus.OK, "image/png", self.painter.draw(**read_request(self.rfile.read(length)))
        except (ValueError, modelkiln.KilnError) as error:
            answer = HTTPStatus.BAD_REQUEST, "text/plain; charset=utf-8", f"{error}\n".encode()
        status, kind, body = answer
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves pictures from a bundle.")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--loras", type=Path, help="a folder of .safetensors files, which requests name")
    parser.add_argument("--sizes", default="512x512,512x768", help="the sizes that requests may ask for")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    if arguments.loras and not arguments.loras.is_dir():
        parser.error(f"{arguments.loras} is not a folder")
    try:
        Handler.painter = Painter(arguments.bundle, arguments.loras, arguments.sizes.split(","))
        server = ThreadingHTTPServer(("127.0.0.1", arguments.port), Handler)
    except (modelkiln.KilnError, OSError) as error:
        raise SystemExit(str(error)) from None
    print(f"Serving on http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
