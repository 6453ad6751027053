"""How much of one tier each model and tenant may hold, and does. No I/O."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvd.protocol.status import QuotaStatus
from kvd.store.labels import NOBODY

EACH = "*"  # the name of the quota that each tenant has who has none of its own


@dataclass(eq=False)
class Quota:
    name: str
    limit: int
    evicted: int = 0  # blocks


class Account(NamedTuple):
    """A model or a tenant under its quota."""

    quota: Quota
    tenant: int = NOBODY  # for a model

    @property
    def is_of_a_model(self) -> bool:
        return self.tenant == NOBODY


@dataclass
class Quotas:
    models: dict[str, Quota] = field(default_factory=dict)
    tenants: dict[int, Quota] = field(default_factory=dict)
    each_tenant: Quota | None = None
    used: Counter[Account] = field(default_factory=Counter)  # bytes, of those who hold any

    @property
    def limits_tenants(self) -> bool:
        return bool(self.tenants or self.each_tenant)

    def of_model(self, names: tuple[str, ...]) -> Account | None:
        return next((Account(self.models[name]) for name in names if name in self.models), None)

    def of_tenant(self, tenant: int) -> Account | None:
        quota = self.tenants.get(tenant, self.each_tenant)
        return Account(quota, tenant) if quota and tenant != NOBODY else None

    def room(self, account: Account) -> int:
        return account.quota.limit - self.used[account]

    def charge(self, account: Account | None, nbytes: int) -> None:
        if account:
            self.used[account] += nbytes
            if not self.used[account]:
                del self.used[account]

    def status(self) -> Iterator[QuotaStatus]:
        fullest: Counter[Quota] = Counter()
        for account, used in self.used.items():
            fullest[account.quota] = max(fullest[account.quota], used)
        of_tenants = filter(None, (*self.tenants.values(), self.each_tenant))
        for kind, quotas in (("model", self.models.values()), ("tenant", of_tenants)):
            for quota in quotas:
                yield QuotaStatus(kind, quota.name, quota.limit, fullest[quota], quota.evicted)
