"""The router's account of a request. The split of its time comes from the last decode worker."""

from typing import get_args

from tailrace.engine.errors import EngineError
from tailrace.service.cluster.journey import Journey
from tailrace.service.ledger import Ending, Ledger, Visit
from tailrace.telemetry.timeline import Cause


class RouterLedger(Ledger):
    def __init__(self) -> None:
        super().__init__("")
        self.journeys: dict[Visit, Journey] = {}

    def _ending(self, visit: Visit, now: int) -> Ending:
        journey = self.journeys.pop(visit, None)
        if not (journey and journey.call.admitted):
            return super()._ending(visit, now)
        seconds: dict[Cause, float] = dict.fromkeys(get_args(Cause), 0.0)
        ending = Ending(True, seconds, first_token=journey.first_token)
        if summary := journey.summary:
            seconds |= summary.seconds
            ending.finished, ending.fault = True, summary.error
            ending.fault_kind = "EngineError" if summary.ours else None
            ending.tokens = summary.prompt_tokens, summary.completion_tokens
        else:  # Only the worker's own span has more.
            first = journey.first_token or now
            seconds["prefill"], seconds["decode"] = (
                (first - journey.began) / 1e9,
                (now - first) / 1e9,
            )
            ending.fault = str(journey.error or "") or None
            ending.fault_kind = "EngineError" if isinstance(journey.error, EngineError) else None
        seconds["client"] += visit.upload / 1e9
        seconds["preparing"] += max(0, (now - visit.arrived) / 1e9 - sum(seconds.values()))
        return ending
