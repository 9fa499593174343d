"""The router's request log. A request's latency breakdown comes from its last decode worker."""

from typing import get_args

from tailrace.engine.errors import EngineError
from tailrace.service.cluster.routed_request import RoutedRequest
from tailrace.service.generation.request_log import Ending, RequestContext, RequestLog
from tailrace.telemetry.timeline import Cause


class RouterLog(RequestLog):
    """A `RequestLog` that takes each request's outcome from its `RoutedRequest`."""

    def __init__(self) -> None:
        super().__init__("")
        self.routed_requests: dict[RequestContext, RoutedRequest] = {}

    def _ending(self, ctx: RequestContext, now: int) -> Ending:
        routed = self.routed_requests.pop(ctx, None)
        if not (routed and routed.call.admitted):
            return super()._ending(ctx, now)
        seconds: dict[Cause, float] = dict.fromkeys(get_args(Cause), 0.0)
        ending = Ending(True, seconds, first_token=routed.first_token)
        if summary := routed.summary:
            seconds |= summary.seconds
            ending.finished, ending.fault = True, summary.error
            ending.fault_kind = "EngineError" if summary.server_fault else None
            ending.tokens = summary.prompt_tokens, summary.completion_tokens
        else:  # No summary came, so only the worker's own span has a finer breakdown.
            first = routed.first_token or now
            seconds["prefill"], seconds["decode"] = (
                (first - routed.began) / 1e9,
                (now - first) / 1e9,
            )
            ending.fault = str(routed.error or "") or None
            ending.fault_kind = "EngineError" if isinstance(routed.error, EngineError) else None
        seconds["client"] += ctx.upload / 1e9
        seconds["preparing"] += max(0, (now - ctx.arrived) / 1e9 - sum(seconds.values()))
        return ending
