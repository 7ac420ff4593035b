"""The service on Ray Serve: a deployment for each expert, and one for the gateway.

Ray only carries the calls. The routes, middleware and request loop are those of `foe serve`, and an
expert is hosted as `foe worker` hosts it. Replicas get paths and read the config themselves, so no
key that it names passes through Ray.
"""

import asyncio
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray import get_runtime_context, serve
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from experts.core.errors import Failure, Fault, SetupError
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.types import Input, Options
from experts.host import RETRY_AFTER_S
from experts.remote.worker import CallBody, read_reply, write_call, write_reply
from experts.specs.base import Spec
from experts.specs.kinds import RemoteSpec
from foe_service.config.gateway_file import has_named_keys, is_gateway_file, load_gateway_file
from foe_service.config.loader import Config, load_config
from foe_service.core.errors import InputError
from foe_service.core.logs import log_to_stderr
from foe_service.pool.pool import start_replicas
from foe_service.rest.asgi.callers import API_KEY
from foe_service.rest.asgi.middleware import Access
from foe_service.rest.options import GatewayOptions
from foe_service.rest.worker import hosts_for, load_hosts

GATEWAY = "foe-gateway"
# Ray's default is a whole CPU for each replica, so that a few experts would fill a small machine.
CPUS = 0.25
EXPERTS_WITHIN_S = 120


class Arguments(GatewayOptions):
    """The `args` of the application in Ray's config, named as in `foe serve`."""

    config: Path = Path("foe.yaml")


def build(args: Arguments) -> serve.Application:
    experts = {}
    for prefix, config in _projects(args.config):
        for name, spec in config.experts.items():
            if _is_local(spec):
                # Ray's default of 5 ongoing requests would keep batches from filling.
                deployment = _deployment(ExpertReplica, prefix + name, spec.max_queue)
                experts[_place(config, name)] = deployment.bind(config.path, name)
    # Ray would queue requests past its limit, where we refuse those past ours at once.
    gateway = _deployment(serve.ingress()(GatewayReplica), GATEWAY, 2 * args.max_requests)
    return gateway.bind(args, experts)


def _projects(path: Path) -> Iterator[tuple[str, Config]]:
    """Yield each project once, with what the names of its deployments begin with."""
    if not is_gateway_file(path):
        yield "", load_config(path)
        return
    routes = reversed(list(load_gateway_file(path).routes.items()))
    for config, route in {entry.config: route for route, entry in routes}.items():
        with suppress(InputError):  # the gateway says what is wrong, and serves the other routes
            yield f"{route}.", load_config(config or path)


def _place(config: Config, name: str) -> str:
    """Return what tells an expert from all others, and from itself under other settings."""
    return f"{config.path} {name} {config.experts[name].fingerprint}"


def _deployment(replica: Any, name: str, ongoing: int) -> serve.Deployment:
    return serve.deployment(replica).options(
        name=name, max_ongoing_requests=ongoing, ray_actor_options={"num_cpus": CPUS}
    )


def _is_local(spec: Spec) -> bool:
    """An expert with an address is scaled where it runs, and the gateway calls it there."""
    return spec.kind is not None and not spec.worker and not isinstance(spec, RemoteSpec)


def _hide_gpus_of_others() -> None:
    """Ray shows every GPU to a replica that reserved none, and `device: auto` would take one."""
    if not get_runtime_context().get_accelerator_ids().get("GPU"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


class ExpertReplica:
    """Hosts one expert in a Ray actor."""

    async def __init__(self, path: Path, name: str) -> None:  # type: ignore[misc]  # Ray awaits it
        log_to_stderr(as_json=True)
        _hide_gpus_of_others()
        config = load_config(path)
        hosts = hosts_for(config, [name])
        await load_hosts(config, hosts)
        self._host = hosts[name]

    async def __call__(self, data: dict[str, Any], patience_s: float) -> dict[str, Any]:
        call, fingerprint = CallBody.model_validate(data), self._host.spec.fingerprint
        try:
            return write_reply(
                fingerprint, await self._host.ask(call.inputs, call.chat_options, patience_s)
            )
        except Failure as error:
            return write_reply(fingerprint, error)

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if not self._host.ready:
            raise Failure(Fault.OUTAGE, "the expert has died")


class RayExpert(Expert):
    """An expert's deployment, as the gateway sees it. Ray chooses among its replicas."""

    def __init__(self, handle: DeploymentHandle[Any], name: str, fingerprint: str | None) -> None:
        self._handle = handle
        self._name = name
        self._fingerprint = fingerprint

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, ticket: Ticket | None = None
    ) -> list[Outcome]:
        response: Any = self._handle.remote(
            write_call(self._name, inputs, options), (ticket or Ticket()).patience_s
        )
        try:
            reply = await response
        except asyncio.CancelledError:
            response.cancel()
            raise
        except BackPressureError:
            raise Failure.not_run(
                "its queue is full, at Ray's `max_queued_requests`", RETRY_AFTER_S
            ) from None
        except (RayError, RayServeException) as error:
            raise Failure(Fault.OUTAGE, type(error).__name__, str(error)) from error
        return read_reply(reply, self._fingerprint, len(inputs))


class GatewayReplica:
    """Runs the gateway in a Ray actor."""

    def __init__(self, args: Arguments, handles: Mapping[str, DeploymentHandle[Any]]) -> None:
        self._args = args
        self._handles = handles

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        # These import torch, which an expert's replica may not need.
        from foe_service.rest.app import guarded_app
        from foe_service.rest.gateway import Gateway

        log_to_stderr(as_json=True)
        _hide_gpus_of_others()
        args = self._args
        access = Access.of(API_KEY, args.max_body_mb, args.max_requests)
        # A replica cannot tell where Ray's proxy listens.
        if not (access.keys or has_named_keys(args.config) or args.no_auth):
            raise InputError("set a key in FOE_API_KEY, or `no_auth: true` to let anyone call")
        gateway = Gateway.open(args, self._start)
        await self._wait_for_experts()
        return guarded_app(gateway, replace(access, is_public=args.no_auth))

    async def _wait_for_experts(self) -> None:
        """Requests come as soon as this replica is up, which one dead expert must not prevent."""
        checks: list[Any] = [handle.check_health.remote() for handle in self._handles.values()]
        with suppress(TimeoutError):
            await asyncio.wait_for(
                asyncio.gather(*checks, return_exceptions=True), EXPERTS_WITHIN_S
            )

    def _start(self, config: Config, name: str) -> list[Expert]:
        if not _is_local(spec := config.experts[name]):
            return start_replicas(config, name)
        if (handle := self._handles.get(_place(config, name))) is None:
            raise SetupError("it needs a deployment of its own; deploy the application again")
        return [RayExpert(handle, name, spec.fingerprint)]
