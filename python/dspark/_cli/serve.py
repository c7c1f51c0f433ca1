"""`dspark serve`."""

import logging
import socket
from pathlib import Path
from typing import Any

from dspark._cli import options
from dspark._generation.pipeline import Pipeline
from dspark._server.settings import MAX_BODY_BYTES, MAX_QUEUE, ServerSettings
from dspark._support import extras
from dspark._support.checks import integer
from dspark._support.files import read_text
from dspark._text.chat import TemplateOptions
from dspark._text.chat_prompt import ChatOptions
from dspark.errors import InvalidArgument


def register(commands: Any) -> None:
    parser = options.command(commands, "serve", run, "serve a model over OpenAI's protocol", prints_json=False)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="what clients must send; other users can see it, so prefer $DSPARK_API_KEY")
    add("--allow-no-api-key", action="store_true", help="listen beyond loopback even without a key")
    add(
        "--allowed-host",
        action="append",
        metavar="NAME",
        help="a name that clients use for the server; may be repeated",
    )
    add("--served-model-name", metavar="NAME", help="what clients call the model (default: as --model)")
    add(
        "--max-queue", type=int, default=MAX_QUEUE, help="answers that may wait beyond the batch (default: %(default)s)"
    )
    add("--max-body-bytes", type=int, default=MAX_BODY_BYTES, help="(default: %(default)s)")
    add("--log-level", choices=["debug", "info", "warning", "error"], default="info", help="(default: %(default)s)")
    parser.add_argument("--chat-template", metavar="FILE", help="a Jinja template, in place of the model's own")
    options.add_template(parser)
    options.add_schedule(parser, "auto", "auto")
    options.add_engine(parser)


def run(args: options.Args) -> None:
    extras.require("serve", "fastapi", "prometheus_client", "uvicorn", what="dspark serve needs")
    from dspark._server import app, running

    settings, port = _settings(args), integer("--port", args.port, 0, 65535)
    with running.bind(args.host, port, may_be_public=bool(settings.api_key or args.allow_no_api_key)) as listener:
        pipeline = options.pipeline(args)
        _check_template(pipeline, settings)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", level=logging.WARNING)
        logging.getLogger("dspark").setLevel(args.log_level.upper())
        description = f"{settings.served_model_name} ({options.describe(pipeline)})"
        running.run(app.build_app(pipeline, settings), listener, description)


def _settings(args: options.Args) -> ServerSettings:
    template_kwargs = dict(args.chat_template_kwargs or {})
    if args.chat_template:
        template_kwargs["chat_template"] = read_text(Path(args.chat_template))
        if "{" not in template_kwargs["chat_template"]:
            raise InvalidArgument(f"--chat-template {args.chat_template} holds no Jinja template; name another file")
    TemplateOptions.split(template_kwargs)
    for name in args.allowed_host or ():
        if ":" in name or "/" in name or ("*" in name and name != "*"):
            raise InvalidArgument(f"--allowed-host takes a whole name with no port, or * for all; got {name}")
    return ServerSettings(
        served_model_name=args.served_model_name or args.model,
        api_key=options.api_key(args),
        allowed_hosts=[args.host, socket.gethostname(), *(args.allowed_host or ())],
        max_queue=integer("--max-queue", args.max_queue, 0),
        max_body_bytes=integer("--max-body-bytes", args.max_body_bytes, 1),
        chat_template_kwargs=template_kwargs,
    )


def _check_template(pipeline: Pipeline, settings: ServerSettings) -> None:
    """Fails now if every chat would. A model with no template can still serve /v1/completions."""
    if pipeline.tokenizer.template or settings.chat_template_kwargs:
        pipeline.encode_chat("Hello", ChatOptions(chat_template_kwargs=settings.chat_template_kwargs))
