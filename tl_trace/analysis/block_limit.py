"""What takes most of a block's time, judged from its limiting role's activities alone."""

from collections import defaultdict
from dataclasses import dataclass

from tl_trace.analysis.activities import UNKNOWN
from tl_trace.analysis.role_account import OPEN, RoleAccount, share_of
from tl_trace.data.formatting import listed, percent, quoted

DOMINANT = 0.5  # of the role's time, and
LEAD = 1.5  # times the runner-up: then work is the limit
STALLED = 1 / 3  # of the role's time: then a stall is the limit, whatever else it does
MINOR = 0.1  # a smaller part of the role's time is not worth words
UNEXPLAINED = 0.25  # with more of the role's time unexplained, no kernel is called balanced
RECORDED = 0.9  # with less of the role's time recorded, nothing is concluded
HIDDEN = 0.8  # of the time some block on the SM computes: then one block's stalls may cost nothing
DISTORTED = 0.09  # with more of the time tracing's own, a limit that could be that cost leaves no verdict

# Each activity's limit; and each limit's headline, and the words for time spent on it.
_LIMIT_OF = {"load": "loads", "load wait": "loads", "store": "stores", "store wait": "stores"}
_LIMIT_OF |= {"role wait": "roles", "barrier": "barriers"}
_WORDS = {
    "mma": ("Mostly in MMA", "in MMA"),
    "softmax": ("Mostly in softmax", "in softmax"),
    "reduce": ("Mostly in reductions", "in reductions"),
    "compute": ("Mostly in arithmetic", "in arithmetic"),
    "loads": ("Starved by loads", "on loads"),
    "stores": ("Mostly in stores", "on stores"),
    "roles": ("Held up between roles", "waiting for other roles"),
    "barriers": ("Held up at barriers", "at barriers"),
    OPEN: ("", "in waits too short to call blocked"),
    "mixed": ("Mostly mixed work", "in mixed work"),
}
STALL_LIMITS = ("loads", "roles", "barriers")


@dataclass(frozen=True)
class BlockLimit:
    limit: str
    headline: str
    words: str
    range: str | None = None
    lost: float = 0.0  # the share of the time, where the limit is a stall


def largest_range(account: RoleAccount, limit: str, headline: str, why: str) -> BlockLimit:
    name, share = _top_range(account)
    if name is None:
        return BlockLimit(limit, headline, f"{why}; no range took any time")
    whose = f"{account.who}'s {'time' if account.coverage == 1 else 'recorded time'}"
    return BlockLimit(limit, headline, f"{why}; the largest range is {quoted(name)}, {percent(share)} of {whose}", name)


def block_limit_of(account: RoleAccount, resident: int, sm_working: float | None) -> BlockLimit:
    """`sm_working` is the part of a block's life in which one of the `resident` blocks on its SM computes."""
    who, shares = account.who, defaultdict[str, float](float)
    if account.coverage < RECORDED:
        covered = f"records cover only {percent(account.coverage)} of {who}'s time"
        return largest_range(account, "undecided", "Undecided", covered)
    for activity, share in account.activities.items():
        shares[_LIMIT_OF.get(activity, activity)] += share
    found = _limit_among(shares)
    holds = all(_limit_among(_without(shares, limit, account.doubt)) == found for limit in shares)
    if not holds and (account.doubt < DISTORTED or not found and not account.doubt_measured):
        found, holds = None, True  # it lies at the threshold
    unknown = shares.pop(UNKNOWN, 0)
    ranked = sorted(shares, key=lambda limit: (limit != found, -shares[limit]))
    unclear = unknown + shares["mixed"] + shares[OPEN]
    if not found and (unclear > UNEXPLAINED or not ranked):
        causes = {"in ranges that include waits": share_of(part for part in account.parts if part.site.includes_waits)}
        causes["in no range of its own"] = unknown - sum(causes.values())
        causes |= {_WORDS[limit][1]: shares[limit] for limit in ("mixed", OPEN)}
        where = " or ".join(words for words, share in causes.items() if share >= unclear / 8)
        return largest_range(account, "undecided", "Undecided", f"{percent(unclear)} of {who}'s time is {where}")
    # With much of the time unexplained, the other shares are only lower bounds.
    worded = [limit for limit in ranked if shares[limit] >= MINOR and limit != OPEN][
        : 1 if unknown > UNEXPLAINED else 3
    ]
    parts = [f"{percent(shares[limit])} {_WORDS[limit][1]}" for limit in worded]
    name = None
    if found:
        name, share = _top_range(account, found)
        parts[0] += f" ({'' if share >= 0.9 * shares[found] else 'most in '}{quoted(name or '')})"
    spends = f"{who} spends {listed(parts).replace('%', '% of its time', 1)}"
    if not holds:
        doubt = f"{percent(account.doubt)} of the time is tracing's own"
        doubt = doubt if account.doubt_measured else "too few launches ran to measure what tracing adds to that"
        return BlockLimit("undecided", "Undecided", f"{spends}, but {doubt}", name)
    if not found:
        return BlockLimit("balanced", "No single limit", spends)
    if found not in STALL_LIMITS:
        return BlockLimit(found, _WORDS[found][0], spends, name)
    if sm_working is not None and sm_working >= HIDDEN:
        beside = f"some block on the same SM computes for {percent(sm_working)} of that block's life"
        return BlockLimit("undecided", "Undecided", f"{spends}, but {beside}", name)
    # A range that loads also holds whatever is computed from the loads in the same statements.
    in_ranges = found == "loads" and account.share("load") > account.share("load wait")
    caveat = f"; up to {resident} blocks share an SM, and may fill each other's gaps" if resident > 1 else ""
    return BlockLimit(
        found, "Held up where it loads" if in_ranges else _WORDS[found][0], spends + caveat, name, shares[found]
    )


def _top_range(account: RoleAccount, limit: str | None = None) -> tuple[str | None, float]:
    """The range with most self time behind a limit."""
    shares = defaultdict[str, float](float)
    for part in account.parts:
        if part.site.op != "loop" and limit in (None, _LIMIT_OF.get(part.activity, part.activity)):
            shares[part.name] += part.share
    return max(shares.items(), key=lambda item: item[1], default=(None, 0.0))


def _limit_among(shares: dict[str, float]) -> str | None:
    ranked = sorted(shares, key=lambda limit: -shares[limit])
    first, second, *_ = [*(shares[limit] for limit in ranked), 0, 0]
    found = [limit for limit in ranked if limit in STALL_LIMITS and shares[limit] >= STALLED]
    found += ranked[:1] if first >= max(DOMINANT, LEAD * second) and ranked[0] not in (OPEN, UNKNOWN) else []
    return next(iter(found), None)


def _without(shares: dict[str, float], limit: str, cost: float) -> dict[str, float]:
    """The shares as they would be untraced, if as much of tracing's cost as can lies in this one."""
    cost = min(cost, shares[limit])
    return {other: (share - cost * (other == limit)) / (1 - cost) for other, share in shares.items()}
