"""What a reload may not take away."""

from dataclasses import replace
from pathlib import Path

import pytest

from milepost.config import BackendSettings, Settings, Tenant, User
from milepost.config.reloading import lost_protections

ANN, BOB = Tenant("ann", "hers"), Tenant("bob", "his")
GUARDED = BackendSettings("https://gpu:1", "gpu", key="own", ca_file=Path("ca.pem"), tenants=("ann",))


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ({"api_key": "k"}, {}, ["api-key"]),
        ({"tenants": (ANN,)}, {}, ["every tenant"]),
        ({"api_key": "k", "tenants": (ANN,)}, {"api_key": "k"}, ["every tenant"]),
        ({"admin_key": "a"}, {}, ["admin-key"]),
        ({"metrics_key": "m"}, {}, ["metrics-key"]),
        ({"metrics_key": "m", "api_key": "k"}, {"api_key": "k"}, []),
        ({"api_key": "k", "admin_key": "a"}, {"api_key": "k"}, ["admin-key"]),
        ({"tls_cert": Path("c.pem")}, {}, ["tls-cert"]),
        ({"users": (User("cy", "k"),)}, {}, ["every user"]),
        ({"require_key": True}, {}, ["require-key"]),
        ({"user_header": "X-User"}, {}, ["user-header"]),
        ({"users": (User("cy", "k"),)}, {"require_key": True}, []),
        ({}, {"api_key": "k"}, []),
        ({"api_key": "k", "admin_key": "a"}, {"api_key": "other", "admin_key": "another"}, []),
        ({"api_key": "k"}, {"tenants": (ANN,)}, []),
        ({"tenants": (ANN, BOB)}, {"tenants": (BOB,)}, []),
        ({"backends": (GUARDED,)}, {"backends": (BackendSettings("http://other:1", "other"),)}, []),
    ],
)
def test_a_protection_may_be_added_or_changed_but_not_taken_away(old, new, lost):
    assert lost_protections(Settings(**old), Settings(**new)) == lost


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        ({"key": None}, "key"),
        ({"key": None, "name": "gpu:1"}, "key"),
        ({"key": None, "url": "https://moved:1"}, "key"),
        ({"ca_file": None}, "ca-file"),
        ({"tenants": ()}, "tenants"),
        ({"url": "http://gpu:1"}, "https"),
    ],
)
def test_a_backend_keeps_its_protections_under_its_name_or_its_address(change, lost):
    new = Settings((replace(GUARDED, **change),))
    assert lost_protections(Settings((GUARDED,)), new) == [f"the {lost} of backend 'gpu'"]
