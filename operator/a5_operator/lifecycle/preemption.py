"""A job's own part in a preemption. `placement.preemption` chooses the victims.

1. The preemptor stores its victims in its status. That one write is the decision, and a new leader carries it out.
2. Each victim finds itself there, abandons its plan, lets an attempt save its work, and has its pods deleted.
3. Once none of those pods can bind any more, the victim drops its plan. Its new pods wait in the queue.
4. The preemptor gets its plan when the NPUs are free.
"""

import dataclasses

from a5_operator.api import meta, ranktable
from a5_operator.api.preemption import Holding, Preempted
from a5_operator.api.ranktable import Phase, PlanState, RankTableStatus, StoredPlan
from a5_operator.api.reasons import Reason
from a5_operator.api.restarts import AttemptState, Cause
from a5_operator.errors import counted, listed
from a5_operator.lifecycle import attempts, interruptions, lost_ranks, restarts
from a5_operator.lifecycle.standing import Order, Outlook, Standing
from a5_operator.lifecycle.state import Decision, Event, State, not_ready
from a5_operator.placement.preemption import Obstacle
from a5_operator.placement.request import Refusal

_BIND_TIMEOUTS = 2
"""A job whose pods keep failing to bind would clear one set of nodes after another."""
_WOULD_FIT = "It would fit if jobs of lower priority were preempted, but"
_OBSTACLES = {
    Obstacle.OFF: "preemption is off. An administrator can set the chart's operator.preemption to true.",
    Obstacle.NEVER: "its PriorityClass has preemptionPolicy: Never.",
    Obstacle.KUEUE: "Kueue manages it, so its ClusterQueue's preemption policy decides that.",
    Obstacle.PAUSED: "other pods took the nodes of its last preemption, so it waits before the next.",
    Obstacle.UNBOUND: "its pods did not bind in its last plans, so it preempts nothing until they have.",
    Obstacle.BUDGET: "their PodDisruptionBudgets do not allow that now.",
    Obstacle.PROTECTED: "some of them are Kueue's, have begun to finish, or cannot be restarted safely.",
}


def standing(state: State, status: RankTableStatus) -> Standing | None:
    """`status` is the newest. None for a job that neither holds nor wants nodes."""
    priority = status.plan.priority if status.plan else max((pod.priority for pod in state.pods), default=None)
    if priority is None or status.phase is Phase.FINISHED:
        return None
    holding = _holding(state, status)
    return Standing(priority, holding, holding is not None and _is_protected(state), _barred(state, status))


def step(state: State) -> Decision | None:
    """The victim's side. Returns None unless the job is giving way."""
    status, orders = state.status, state.preemption.orders
    if status.plan is None:
        return None
    if (preempted := status.preempted) is None:
        if not orders or (preempted := _obeyed(standing(state, status), orders, state.now)) is None:
            return None
        status = _begin(state, status.plan, preempted)
    if status.attempt and status.attempt.state in (AttemptState.SAVING, AttemptState.FREEZING):
        doing = "save a checkpoint" if status.attempt.state is AttemptState.SAVING else "pause"
        return Decision(not_ready(status, Reason.PREEMPTED, f"{preempted.message} Its ranks first {doing}."))
    # A pinned pod can bind until it is deleted, and nothing but the plan keeps its NPUs from the preemptor.
    may_bind = any(pod.pin and pod.deadline is None and not pod.finished for pod in state.pods)
    status = not_ready(status, Reason.PREEMPTED, _with_next(preempted), plan=status.plan if may_bind else None)
    return Decision(status, restart=state.running)


def without_pods(status: RankTableStatus, orders: tuple[Order, ...], now: int) -> RankTableStatus:
    """The same for a group whose pods are all gone or terminating, so that it has no workload to decide from."""
    if status.plan is None:
        return status
    if (preempted := status.preempted) is None:
        if (preempted := _obeyed(Standing(status.plan.priority, Holding.RESERVED), orders, now)) is None:
            return status
        status = _recorded(status, preempted)
    return not_ready(status, Reason.PREEMPTED, _with_next(preempted), plan=None)


def add_to(decided: Decision, state: State) -> Decision:
    """The preemptor's side, and what a waiting job says of preemption."""
    status, outlook, events = decided.status, state.preemption.outlook, list(decided.events)
    has_nodes = status.phase is Phase.READY or (status.plan and status.plan.state is PlanState.ACTIVE)
    if status.preempted and has_nodes:
        status = status.model_copy(update={"preempted": None})
    result = state.scheduling
    if decided.pending is None:
        if status.preempting:
            status = status.model_copy(update={"preempting": None})
    elif result and result.pending == decided.pending and isinstance(result.answer, Refusal) and status.ready:
        earlier = status.preempting.victims if status.preempting else ()
        if outlook.preempting and not set(outlook.preempting.victims) <= set(earlier):
            events.append(Event(Reason.PREEMPTING, _preempting(outlook), warning=False))
        status = _with_outlook(status, status.ready, outlook)
    return decided if status is decided.status else dataclasses.replace(decided, status=status, events=events)


def _holding(state: State, status: RankTableStatus) -> Holding | None:
    plan = status.plan
    if plan is None or plan.state is PlanState.LAPSED or status.preempted:
        return None
    if not state.running:
        is_starting = plan.state is PlanState.ACTIVE and plan.deserted_at is None
        return Holding.RUNNING if is_starting else Holding.RESERVED
    is_idle = status.attempt is None or status.attempt.state is AttemptState.STOPPED
    return Holding.STOPPED if state.in_place and plan.state is PlanState.REPAIRING and is_idle else Holding.RUNNING


def _is_protected(state: State) -> bool:
    attempt, gang = state.status.attempt, state.gang
    is_ending = attempt is not None and attempt.state in (AttemptState.SUCCEEDED, AttemptState.FAILED)
    # While a workload has a wrong setting, its new pods would be refused.
    cannot_return = gang.problem or gang.ignored_edit or any(pod.owner is None for pod in state.running)
    is_unsafe = cannot_return or restarts.obstacle(state)
    return bool(state.preemption.is_kueues or is_unsafe or is_ending or lost_ranks.has_begun_to_finish(state))


def _barred(state: State, status: RankTableStatus) -> Obstacle | None:
    if state.preemption.is_kueues:
        return Obstacle.KUEUE
    if not all(pod.preempts for pod in state.pods):
        return Obstacle.NEVER
    return Obstacle.UNBOUND if status.bind_timeouts >= _BIND_TIMEOUTS else None


def _begin(state: State, plan: StoredPlan, preempted: Preempted) -> RankTableStatus:
    status = _recorded(state.status, preempted).model_copy(update={"plan": plan.in_state(PlanState.ABANDONED)})
    status = interruptions.begun(status, state.now, Cause.EVICTION, preempted.message)
    if not (state.in_place and attempts.runs(status)):
        return status
    state = dataclasses.replace(state, status=status)
    return attempts.interrupt(state, preempted.message.rstrip("."), Cause.EVICTION).status


def _obeyed(found: Standing | None, orders: tuple[Order, ...], now: int) -> Preempted | None:
    if found is None or (order := next(filter(found.obeys, orders), None)) is None:
        return None
    # Whoever can read this namespace may have no right to the names in another.
    other = f"job {order.name}" if order.name else "a job in another namespace"
    what = "was preempted by" if found.holding is Holding.RUNNING else "had stopped, and gave up its nodes to"
    message = f"The job, of priority {found.priority}, {what} {other}, of priority {order.priority}."
    return Preempted(at=now, by=order.uid, message=message)


def _recorded(status: RankTableStatus, preempted: Preempted) -> RankTableStatus:
    return status.model_copy(update={"preempted": preempted, "preemptions": status.preemptions + 1})


def _with_next(preempted: Preempted) -> str:
    return f"{preempted.message} It goes back into the queue, and uses no retry."


def _with_outlook(status: RankTableStatus, ready: meta.Condition, outlook: Outlook) -> RankTableStatus:
    """These sentences go first, since an Event's message is cut short and a refusal can be long."""
    sentences = [status.preempted.message] if status.preempted else []
    if outlook.preempting:
        sentences.append(_preempting(outlook))
    elif outlook.obstacle:
        sentences.append(f"{_WOULD_FIT} {_OBSTACLES[outlook.obstacle]}")
    if not sentences and status.preempting is None:
        return status
    told = meta.condition(ranktable.READY, False, Reason(ready.reason), " ".join([*sentences, ready.message]))
    conditions = tuple(told if each is ready else each for each in status.conditions)
    return status.model_copy(update={"conditions": conditions, "preempting": outlook.preempting})


def _preempting(outlook: Outlook) -> str:
    victims = outlook.victims
    names = [victim.name for victim in victims if victim.name]
    if foreign := len(victims) - len(names):
        names.append(f"{foreign:,} in other namespaces")
    jobs = "job" if any(victim.holding is Holding.RUNNING for victim in victims) else "stopped job"
    return (
        f"The job takes the place of {counted(len(victims), jobs)} of lower priority with "
        f"{counted(sum(victim.npus for victim in victims), 'NPU')} ({listed(names)}), and starts when those are free."
    )
