"""Serves pictures from a bundle over HTTP. Each request names its own model and LoRA.

python serve.py served --loras loras
curl -o cat.png localhost:8000 -d '{"prompt": "a cat", "lora": "ink", "seed": 1}'
"""

import argparse
import asyncio
import base64
import contextlib
import io
import json
import logging
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import torch
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect

import modelkiln

MOST_BYTES, MOST_STEPS, MOST_PICTURES = 100_000, 150, 10
SECONDS_FOR_A_BODY = 30
OPENAI_ROUTE = "/v1/images/generations"
log = logging.getLogger("service")


class Refusal(Exception):
    """Carries all that a client is told. modelkiln's messages name paths and other models, so they go to the log."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        self.status, self.message = status, message


class Common(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    model: str = "default"
    lora: str = ""
    steps: Annotated[int, Field(ge=1, le=MOST_STEPS)] = 20


Seed = Annotated[int, Field(ge=0, lt=2**63)]
Body = TypeVar("Body", bound=Common)


class Picture(Common):
    prompt: str = ""
    seed: Seed = 0
    width: int = 512
    height: int = 512


class Generation(Common):
    """Has those of OpenAI's fields that can take effect here. Any other is refused."""

    prompt: str
    seed: Seed = Field(default_factory=lambda: secrets.randbits(63))
    n: Annotated[int, Field(ge=1, le=MOST_PICTURES)] | None = None
    size: str | None = None
    response_format: Literal["b64_json"] | None = None
    output_format: Literal["png"] | None = None
    quality: Literal["auto"] | None = None
    stream: Literal[False] | None = None
    user: str | None = None


def stamp(file: Path) -> tuple[int, ...]:
    """Returns what changes when a file is replaced or written to."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Painter:
    """Holds the pipeline. It has one set of weights, so only one thread may use it."""

    def __init__(self, bundle: Path, loras: Path | None) -> None:
        self._bundle, self._loras = bundle, loras
        self.pipe: Any = None
        self._lora: tuple[Path, tuple[int, ...]] | None = None
        self.open()

    def _stamps(self) -> dict[Path, tuple[int, ...]]:
        return {file: stamp(file) for file in self._bundle.rglob("*") if file.is_file()}

    def close(self) -> None:
        """Drops the pipeline, and with it the copy that it keeps of a LoRA."""
        with contextlib.suppress(modelkiln.KilnError):
            self._set_lora(None)
        self.pipe = self._lora = None

    def open(self) -> None:
        self.close()  # The GPU may have no room for two.
        self._opened = self._stamps()
        self.pipe = modelkiln.pipeline(bundle=self._bundle)
        self.pipe.set_progress_bar_config(disable=True)

    def _require_model(self, name: str) -> None:
        record = json.loads((self._bundle / "bundle.json").read_bytes())
        if name not in ("default", record.get("model"), *record.get("models", ())):
            raise Refusal(HTTPStatus.BAD_REQUEST, f"There is no model {name!r}.")

    def _find_lora(self, name: str) -> Path:
        # A name is looked for among the files, and is never made into a path.
        files = self._loras.glob("*.safetensors") if self._loras else ()
        if (found := next((file for file in files if file.stem == name), None)) is None:
            raise Refusal(HTTPStatus.BAD_REQUEST, f"There is no LoRA {name!r}.")
        return found

    def _set_lora(self, file: Path | None) -> None:
        wanted = file and (file, stamp(file))
        if self._lora and self._lora != wanted:
            self.pipe.unload_lora_weights()
            self._lora = None
        if wanted and not self._lora:
            self.pipe.load_lora_weights(file)
            self._lora = wanted

    def _take(self, model: str, lora: Path | None) -> None:
        """Gives the pipeline a request's weights. A bundle that has been replaced may need a new pipeline."""
        if self.pipe is not None:
            try:
                self.pipe.set_weights(model)
                return self._set_lora(lora)
            except modelkiln.KilnError:
                if self._stamps() == self._opened:
                    raise
        self.open()
        self.pipe.set_weights(model)
        return self._set_lora(lora)

    def draw(self, asked: Picture | Generation, size: str, count: int) -> list[bytes]:
        try:
            self._require_model(asked.model)
            self._take(asked.model, self._find_lora(asked.lora) if asked.lora else None)
        except (modelkiln.KilnError, OSError, ValueError) as error:
            log.error("%s", error)
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "That model or LoRA cannot be loaded now.") from None
        (width, height), pictures = map(int, size.split("x")), []
        for seed in range(asked.seed, asked.seed + count):
            call = {"num_inference_steps": asked.steps, "generator": torch.Generator().manual_seed(seed)}
            try:
                result = self.pipe(asked.prompt, height=height, width=width, **call)
            except modelkiln.PromptTooLong:
                raise Refusal(
                    HTTPStatus.BAD_REQUEST, "The prompt is longer than the model reads. Shorten it."
                ) from None
            result.images[0].save(png := io.BytesIO(), "PNG")
            pictures.append(png.getvalue())
        return pictures


class Queue:
    """Runs jobs one at a time, in the order in which they came, and turns away those that it has no room for."""

    def __init__(self, length: int) -> None:
        self.length, self.jobs = length, 0
        self._turn, self._thread = asyncio.Lock(), ThreadPoolExecutor(1)

    async def run(self, request: Request, job: Callable[[], Any]) -> Any:
        if self.jobs >= self.length:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "The queue is full. Try again later.")
        self.jobs += 1
        try:
            async with self._turn:
                if await request.is_disconnected():
                    raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "The client has stopped waiting.")
                return await asyncio.wrap_future(self._thread.submit(job))
        except Refusal:
            raise
        except Exception:
            log.exception("A request has failed.")
            raise Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "The picture could not be drawn.") from None
        finally:
            self.jobs -= 1


async def read(request: Request, kind: type[Body]) -> Body:
    """Reads JSON whatever the content type is, since `curl -d` calls it a form."""
    body = b""
    try:
        async with asyncio.timeout(SECONDS_FOR_A_BODY):
            async for chunk in request.stream():
                if len(body := body + chunk) > MOST_BYTES:
                    raise Refusal(HTTPStatus.BAD_REQUEST, f"Send at most {MOST_BYTES} bytes.")
        return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except (TimeoutError, ClientDisconnect):
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "The body did not arrive.") from None
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, first['loc'])) or 'The body'}: {first['msg']}"
        raise Refusal(HTTPStatus.BAD_REQUEST, f"{fault}. Send an object with {', '.join(kind.model_fields)}.") from None


def application(painter: Painter, sizes: list[str], queue: Queue) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> Any:
        yield
        painter.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    async def draw(request: Request, asked: Picture | Generation, size: str, count: int = 1) -> list[bytes]:
        if size not in sizes:
            raise Refusal(HTTPStatus.BAD_REQUEST, f"Ask for a size of {', '.join(sizes)}.")
        return await queue.run(request, lambda: painter.draw(asked, size, count))

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        headers = {"Retry-After": "5"} if refusal.status == HTTPStatus.SERVICE_UNAVAILABLE else None
        if request.url.path != OPENAI_ROUTE:
            return PlainTextResponse(f"{refusal.message}\n", refusal.status, headers)
        kind = "invalid_request_error" if refusal.status < HTTPStatus.INTERNAL_SERVER_ERROR else "server_error"
        error = {"message": refusal.message, "type": kind, "param": None, "code": None}
        return JSONResponse({"error": error}, refusal.status, headers)

    @app.post("/")
    async def picture(request: Request) -> Response:
        asked = await read(request, Picture)
        (png,) = await draw(request, asked, f"{asked.width}x{asked.height}")
        return Response(png, media_type="image/png")

    @app.post(OPENAI_ROUTE)
    async def generations(request: Request) -> dict[str, Any]:
        asked = await read(request, Generation)
        size = sizes[0] if asked.size in (None, "auto") else asked.size
        log.info("Drawing with the seed %d for the user %r.", asked.seed, asked.user)
        data = [{"b64_json": base64.b64encode(png).decode()} for png in await draw(request, asked, size, asked.n or 1)]
        return {"created": int(time.time()), "data": data, "output_format": "png", "size": size}

    @app.get("/health")
    async def health(request: Request) -> Response:
        # A balancer sends no request to a server that is down, so this check has to bring it back.
        if painter.pipe is None and not queue.jobs:
            with contextlib.suppress(Refusal):
                await queue.run(request, painter.open)
        is_up = painter.pipe is not None
        status = HTTPStatus.OK if is_up else HTTPStatus.SERVICE_UNAVAILABLE
        return JSONResponse({"status": "ok" if is_up else "down", "queue": queue.jobs}, status)

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves pictures from a bundle.")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--loras", type=Path, help="a folder of .safetensors files, which requests name")
    parser.add_argument("--sizes", default="512x512,512x768", help="the sizes that requests may ask for")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--queue", type=int, default=64, help="the most requests that are drawn or waiting at once")
    arguments = parser.parse_args()
    sizes = arguments.sizes.replace(" ", "").split(",")
    if arguments.loras and not arguments.loras.is_dir():
        parser.error(f"{arguments.loras} is not a folder")
    if arguments.queue < 1 or not all(size.replace("x", "", 1).isdecimal() and "x" in size[1:-1] for size in sizes):
        parser.error("give a --queue of 1 or more, and --sizes such as 512x512,512x768")
    logging.basicConfig(level=logging.INFO, format="%(levelname)s: %(message)s")
    try:
        painter = Painter(arguments.bundle, arguments.loras)
        listener = socket.create_server((arguments.host, arguments.port), backlog=2048)
    except (modelkiln.KilnError, OSError, OverflowError) as error:
        raise SystemExit(str(error)) from None
    print(f"Serving on http://{arguments.host}:{listener.getsockname()[1]}", flush=True)
    config = uvicorn.Config(application(painter, sizes, Queue(arguments.queue)), log_config=None)
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main()
