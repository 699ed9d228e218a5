"""The HTTP application: `POST /predict`, `GET /health` and `GET /metrics`."""

import asyncio
import base64
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from PIL import Image
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from salnet import __version__
from salnet.data.images.loading import Upload
from salnet.methods.rendering import encode_image
from salnet.serving.batching import Batcher
from salnet.serving.metrics import ServerMetrics
from salnet.serving.predictor import REJECTION, Prediction, Predictor
from salnet.serving.protocol import LingeringResponse, check_origin, check_token, read_upload
from salnet.serving.schemas import Failure, Health, Outputs, Record, Region
from salnet.utils.errors import ImageError

_RENDERING_THREADS = 2  # each holds several maps of an image's full size
_FILE = {"type": "string", "format": "binary"}
_REQUEST_BODY = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _FILE},
        "multipart/form-data": {"schema": {"type": "object", "properties": {"image": _FILE}}},
    },
}
_Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


@dataclass(frozen=True)
class ServerSettings:
    """The model file's `checksum`, the `token` (empty for none), and `salnet serve`'s limits."""

    checksum: str
    token: bytes
    queue_size: int
    max_megabytes: int
    max_megapixels: int
    upload_timeout: float


def create_app(predictor: Predictor, settings: ServerSettings) -> FastAPI:
    """Return the application for a `predictor` that explains, after warming up its model."""
    service, model = _Service(predictor, settings), predictor.model
    height, width = model.extractor.typical_size or (64, 64)
    model.explain([Image.new("RGB", (width, height))]).regions(0)  # loads kernels and libraries
    app = FastAPIOffline(title="salnet", version=__version__, redoc_url=None)
    app.router.responses = {"4XX": {"model": Failure}, "5XX": {"model": Failure}}
    protected = [Depends(service.authorize)]
    body = {"requestBody": _REQUEST_BODY}
    app.post("/predict", dependencies=protected, openapi_extra=body)(service.predict)
    app.get("/health")(service.get_health)
    app.get("/metrics", dependencies=protected, response_class=Response)(service.get_metrics)
    for error_type in (HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, service.reject)
    return app


class _Service:
    """The endpoints. Threads do all the slow work, so the event loop always responds."""

    def __init__(self, predictor: Predictor, settings: ServerSettings) -> None:
        self._model, self._settings, self._queue_length = predictor.model, settings, 0
        self._metrics = ServerMetrics(predictor.drift)
        self._metrics.queue_length.set_function(lambda: self._queue_length)
        self._batcher = Batcher(predictor, self._metrics.batch_size.observe)
        self._decoders = ThreadPoolExecutor(max(2, torch.get_num_threads()))
        self._renderers = ThreadPoolExecutor(_RENDERING_THREADS)

    async def authorize(self, request: Request, bearer: _Credentials) -> None:
        if self._settings.token:
            check_token(bearer.credentials if bearer else "", self._settings.token)
        else:
            check_origin(request)

    async def predict(self, request: Request, outputs: Annotated[Outputs, Query()]) -> Record:
        """Score one image file, in any format that `salnet predict` reads."""
        settings, start_time = self._settings, time.perf_counter()
        if self._queue_length >= settings.queue_size:
            message = f"The queue is full, at --queue-size {settings.queue_size}. Retry later."
            raise HTTPException(503, message, {"Retry-After": "1"})
        self._queue_length += 1
        try:
            content = await read_upload(request, settings.max_megabytes, settings.upload_timeout)
            record = await self._score(content, outputs)
        finally:
            self._queue_length -= 1
        self._metrics.latency.observe(time.perf_counter() - start_time)
        if record.verdict:
            self._metrics.verdicts.labels(record.verdict).inc()
        if name := record.defect_class if record.verdict else record.predicted:
            self._metrics.classes.labels(name).inc()
        return record

    async def get_health(self) -> Health:
        """Identify the model. This needs no token."""
        return Health(status="ok", checksum=self._settings.checksum)

    async def get_metrics(self) -> Response:
        """Return counts, latency and drift in Prometheus's text format."""
        return Response(self._metrics.format_text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def reject(self, request: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            cause = error.errors()[0]
            error = HTTPException(400, f"{cause['loc'][-1]}: {cause['msg']}.")
        assert isinstance(error, HTTPException)
        self._metrics.errors.labels(error.status_code).inc()
        content = REJECTION | {"error": error.detail}
        return LingeringResponse(content, error.status_code, error.headers)

    async def _score(self, content: bytes, outputs: Outputs) -> Record:
        """Decode before queueing, so that a bad image gets its response at once."""
        run = asyncio.get_running_loop().run_in_executor
        upload = Upload(content, self._settings.max_megapixels * 10**6)
        try:
            decoded = await run(self._decoders, self._model.extractor.load_image, upload)
            future = self._batcher.submit(replace(upload, decoded=decoded))
            prediction = await asyncio.wrap_future(future)
            return await run(self._renderers, self._build_record, prediction, outputs)
        except ImageError as error:
            raise HTTPException(400, str(error)) from None
        except Exception as error:
            logging.getLogger(__name__).exception("A prediction failed.")
            raise HTTPException(500, f"The prediction failed: {type(error).__name__}.") from None

    def _build_record(self, prediction: Prediction, outputs: Outputs) -> Record:
        classes = self._model.classes
        scores = dict(zip(classes, prediction.scores.tolist(), strict=True))
        fields = {"scores": scores, "checksum": self._settings.checksum}
        record = Record.model_validate(prediction.row | fields)
        record.threshold = prediction.threshold if record.verdict else None
        if outputs.regions:
            record.regions = [
                Region(class_name=classes[label], bbox=box, score=score)
                for label, box, score in prediction.find_regions()
            ]
        record.overlay = _encode_png(prediction.render_overlay()) if outputs.overlay else None
        record.mask = _encode_png(prediction.render_mask()) if outputs.mask else None
        return record


def _encode_png(image: Image.Image) -> str:
    return base64.b64encode(encode_image(image, "PNG", compress_level=1)).decode()
