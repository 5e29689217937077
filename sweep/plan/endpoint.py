"""Plans a run against `url=`, a server that is already running."""

from sweep.config.run import ENDPOINT, URL_NOT_GIVEN, Config
from sweep.config.schema import Hardware, Model
from sweep.core.errors import UsageError
from sweep.model.server import Server
from sweep.plan.recipe import Recipe, name_or_folder


def with_endpoint_labels(config: Config) -> Config:
    """The grid needs one model, GPU type and engine, although an endpoint gives no choice of them."""
    if config.model:
        raise UsageError(f"+exp={config.experiment} starts its own servers. With url=, use +exp=endpoint.")
    if len(config.hardware) > 1:
        raise UsageError("With url=, hardware is only a label for the results. Name one GPU type.")
    labels = {
        "model": {ENDPOINT: Model(name=ENDPOINT, checkpoint="stand-in", precision="")},
        "hardware": config.hardware or {ENDPOINT: Hardware(name=ENDPOINT, gpus_per_node=0)},
        "engine": dict(list(config.engine.items())[:1]),
    }
    return config.model_copy(update=labels)


def endpoint_server(recipe: Recipe) -> Server:
    """The recipe is used only to install an engine's client."""
    cell, config = recipe.cell, recipe.config
    if config.url == URL_NOT_GIVEN:
        raise UsageError("Give the server's address as url=http://HOST:PORT.")
    if config.server.args or config.server.env or config.arms:
        raise UsageError("url= starts no server, so server.args, server.env and arms cannot be used with it.")
    if config.axes.choices:
        raise UsageError("url= starts no server, so axes cannot be used with it.")
    if recipe.runtime.ref:
        raise UsageError("url= starts no server, so a ref or a git URL cannot be used with it.")
    if config.tune.boots:
        raise UsageError("tune.boots starts its own servers, so it cannot be used with url=.")
    if config.profile.seconds:
        raise UsageError("profile.seconds cannot be used with url=, as the trace would stay on its machine.")
    return Server(
        model=config.served_model or config.tokenizer or "",
        tokenizer=name_or_folder(config.tokenizer or ""),
        served_name=config.served_model,
        hardware=None if cell.hardware.name == ENDPOINT else cell.hardware.name,
        gpus=config.gpus,
        runtime=recipe.runtime,
        url=config.url,
        api_key=config.key_to_send,
        api_key_env=config.api_key_env,
        headers=cell.load.sent_headers,
    )
