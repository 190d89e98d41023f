"""Contract tests for both limit stores, then tests of the state that gateways share."""

import random
import signal
import socket
import time

import trustme
from twisted.internet import reactor
from twisted.internet.defer import CancelledError, Deferred, gatherResults
from twisted.internet.task import deferLater
from twisted.trial.unittest import TestCase

from anvil.auth.caller import Caller, CallerRole
from anvil.auth.client_keys import ClientKeyStore, KeyPermissions
from anvil.config.sections.root import Config
from anvil.config.sections.server import ClusterConfig, ServerConfig
from anvil.errors.api import ApiError
from anvil.errors.config import SetupError
from anvil.limits.factory import open_limit_store
from anvil.testing.processes import find_free_port
from tests.limits.support import (
    ValkeyServer,
    make_temporary_directory,
    set_environment_variable,
    skip_recovery_period,
    wait_until,
)

SINGLE_SLOT_LIMITS = {"member": 1}


class OffsetClock:
    """A proxy for the reactor that adds `offset_s` to both clocks."""

    offset_s = 0

    def __getattr__(self, name):
        return getattr(reactor, name)

    def seconds(self):
        return reactor.seconds() + self.offset_s

    def get_unix_time(self):
        return time.time() + self.offset_s


class LimitStoreTestCase(TestCase):
    cluster = None

    def setUp(self):
        self.directory = make_temporary_directory(self)
        self.clock = OffsetClock()
        self.recovery_patch = skip_recovery_period(self)

    def open_store(self, name="a", cluster=None, get_local_load=dict):
        server = ServerConfig(state_dir=self.directory / name)
        config = Config(path=self.directory, server=server, cluster=cluster or self.cluster)
        limit_store = open_limit_store(config, self.clock, self.clock.get_unix_time, get_local_load)
        self.addCleanup(limit_store.close_store)
        return limit_store

    async def expect_error(self, operation):
        with self.assertRaises(ApiError) as raised:
            await operation
        return raised.exception


class LimitStoreContract:
    async def test_a_client_cannot_exceed_max_concurrency(self):
        limit_store, caller = self.open_store(), Caller("a", CallerRole.CLIENT, max_concurrency=2)
        release = await limit_store.admit_request(caller)
        await limit_store.admit_request(caller)
        error = await self.expect_error(limit_store.admit_request(caller))
        assert (error.status, error.code) == (429, "client_concurrency_exhausted")
        await limit_store.admit_request(Caller("b", CallerRole.CLIENT, max_concurrency=1))
        release()
        release()
        await limit_store.admit_request(caller)
        await self.expect_error(limit_store.admit_request(caller))

    async def test_a_rate_limit_error_has_retry_after(self):
        limit_store = self.open_store()
        caller = Caller("a", CallerRole.CLIENT, max_concurrency=1, requests_per_minute=2)
        for _ in range(2):
            (await limit_store.admit_request(caller))()
        for _ in range(2):
            error = await self.expect_error(limit_store.admit_request(caller))
            assert (error.status, error.code) == (429, "client_rate_exhausted")
            assert 30 < error.retry_after <= 60

    async def test_a_lease_acquires_all_its_limits_or_none(self):
        limit_store = self.open_store()
        assert await limit_store.acquire_lease({"tier": 2, "one": 1})
        assert await limit_store.acquire_lease({"tier": 2, "one": 1}) is None
        assert await limit_store.acquire_lease({"tier": 2, "two": 1})
        assert await limit_store.acquire_lease({"tier": 2, "three": 1}) is None

    async def test_the_maximum_cost_is_reserved_until_the_actual_cost_is_known(self):
        limit_store = self.open_store()
        finalize_cost = await limit_store.reserve_budget("cloud", 0.7, 1)
        error = await self.expect_error(limit_store.reserve_budget("cloud", 0.4, 1))
        assert error.code == "budget_exhausted"
        await limit_store.reserve_budget("other", 1, 1)
        finalize_cost(0.1)
        await limit_store.reserve_budget("cloud", 0.9, 1)
        assert limit_store.get_spent_usd("cloud") == 1

    async def test_the_budget_resets_daily(self):
        limit_store = self.open_store()
        finalize_cost = await limit_store.reserve_budget("cloud", 1, 1)
        self.clock.offset_s = 86400
        finalize_cost(1)
        assert limit_store.get_spent_usd("cloud") == 0
        await limit_store.reserve_budget("cloud", 1, 1)

    async def test_a_cancelled_reservation_costs_nothing(self):
        limit_store = self.open_store()
        pending_reservation = Deferred.fromCoroutine(limit_store.reserve_budget("cloud", 1, 1))
        pending_reservation.cancel()
        self.failureResultOf(pending_reservation, CancelledError)
        assert limit_store.get_spent_usd("cloud") == 0
        await limit_store.reserve_budget("cloud", 1, 1)

    async def test_drains_and_budget_reservations_survive_a_crash(self):
        limit_store = self.open_store()
        await limit_store.reserve_budget("cloud", 0.8, 1)
        await limit_store.set_drain(("big", None), "promotion")
        await limit_store.set_drain(("big", "b"), "fan")
        await limit_store.set_drain(("small", None), "disk")
        await limit_store.set_drain(("small", None), None)
        reopened_store = self.open_store()
        assert (
            reopened_store.drains
            == limit_store.drains
            == {("big", None): "promotion", ("big", "b"): "fan"}
        )
        await self.expect_error(reopened_store.reserve_budget("cloud", 0.3, 1))

    async def test_spending_that_cannot_be_saved_is_refused(self):
        limit_store = self.open_store()
        (self.directory / "a").write_text("a file in place of the state directory")
        error = await self.expect_error(limit_store.reserve_budget("cloud", 0.1, 1))
        assert error.code == "state_not_saved"
        assert limit_store.get_spent_usd("cloud") == 0


class LocalLimitStoreTests(LimitStoreContract, LimitStoreTestCase):
    async def test_the_rate_limit_uses_a_sliding_window(self):
        limit_store = self.open_store()
        caller = Caller("a", CallerRole.CLIENT, requests_per_minute=2)
        await limit_store.admit_request(caller)
        self.clock.offset_s = 50
        await limit_store.admit_request(caller)
        self.clock.offset_s = 61
        await limit_store.admit_request(caller)
        error = await self.expect_error(limit_store.admit_request(caller))
        assert error.code == "client_rate_exhausted"

    def assert_state_file_rejected(self, content, expected_message):
        (self.directory / "a").mkdir()
        (self.directory / "a/drains.json").write_bytes(content)
        with self.assertRaisesRegex(SetupError, f"drains.json: .*{expected_message}"):
            self.open_store()

    def test_an_empty_state_file_fails_startup(self):
        self.assert_state_file_rejected(b"", "damaged")

    def test_a_corrupt_state_file_fails_startup(self):
        self.assert_state_file_rejected(b"\xff\xfe{", "damaged")

    def test_another_programs_state_file_fails_startup(self):
        self.assert_state_file_rejected(b'{"version": 1, "tiers": {}}', "not anvil's")

    def test_a_newer_state_file_format_fails_startup(self):
        self.assert_state_file_rejected(b'{"version": 2}', "has format 2")


class ValkeyTestCase(LimitStoreTestCase):
    def setUp(self):
        super().setUp()
        self.socket_path = self.directory / "v.sock"
        self.valkey = ValkeyServer(self.directory, "--unixsocket", self.socket_path)
        self.addCleanup(self.valkey.stop_server)
        self.cluster = ClusterConfig(valkey_url=self.valkey.url, lease_s=2)


class ValkeyLimitStoreTests(LimitStoreContract, ValkeyTestCase):
    pass


class SharedLimitStoreTests(ValkeyTestCase):
    async def open_two_stores(self):
        store_a, store_b = self.open_store("a"), self.open_store("b")
        await wait_until(lambda: store_a.is_reachable and store_b.is_reachable)
        return store_a, store_b

    async def wait_for_lease(self, limit_store, limits=SINGLE_SLOT_LIMITS):
        while (release := await limit_store.acquire_lease(limits)) is None:
            await deferLater(reactor, 0.01)
        return release

    async def test_gateways_never_exceed_a_shared_limit(self):
        limit_stores = await self.open_two_stores()
        rng, lease_holders, holder_counts = random.Random(7), set(), set()

        async def run_worker(worker):
            for _ in range(8):
                release = await self.wait_for_lease(limit_stores[worker % 2], {"member": 3})
                lease_holders.add(worker)
                holder_counts.add(len(lease_holders))
                await deferLater(reactor, rng.random() / 50)
                lease_holders.remove(worker)
                release()

        await gatherResults([Deferred.fromCoroutine(run_worker(worker)) for worker in range(8)])
        assert max(holder_counts) == 3

    async def test_a_released_lease_goes_to_the_waiting_gateway(self):
        store_a, store_b = await self.open_two_stores()
        release = await store_a.acquire_lease(SINGLE_SLOT_LIMITS)
        assert await store_b.acquire_lease(SINGLE_SLOT_LIMITS) is None
        release()
        assert await store_a.acquire_lease(SINGLE_SLOT_LIMITS) is None
        assert await store_b.acquire_lease(SINGLE_SLOT_LIMITS)

    async def assert_client_limit_shared(self, **limit):
        store_a, store_b = await self.open_two_stores()
        caller = Caller("ana", CallerRole.CLIENT, **limit)
        await store_a.admit_request(caller)
        assert (await self.expect_error(store_b.admit_request(caller))).status == 429

    async def test_a_clients_concurrency_limit_is_shared(self):
        await self.assert_client_limit_shared(max_concurrency=1)

    async def test_a_clients_rate_limit_is_shared(self):
        await self.assert_client_limit_shared(requests_per_minute=1)

    async def test_the_budget_is_shared(self):
        store_a, store_b = await self.open_two_stores()
        await store_a.reserve_budget("cloud", 0.6, 1)
        error = await self.expect_error(store_b.reserve_budget("cloud", 0.6, 1))
        assert error.code == "budget_exhausted"
        await store_b.reserve_budget("cloud", 0.4, 1)

    async def test_a_backward_step_of_valkeys_clock_keeps_retry_after_within_a_minute(self):
        limit_store = self.open_store()
        caller = Caller("ana", CallerRole.CLIENT, requests_per_minute=1)
        arrival_ms = (time.time() + 3600) * 1000
        with socket.create_connection(("127.0.0.1", self.valkey.port)) as connection:
            connection.sendall(b"RPUSH anvil:1:rate:ana %d\r\n" % arrival_ms)
            assert connection.recv(64) == b":1\r\n"
        assert 30 < (await self.expect_error(limit_store.admit_request(caller))).retry_after <= 60

    async def test_drains_and_keys_reach_every_gateway(self):
        store_a, store_b = await self.open_two_stores()
        keys_a = ClientKeyStore(self.directory / "a", reactor, time.time)
        keys_b = ClientKeyStore(self.directory / "b", reactor, time.time)
        store_a.replicate_table(keys_a.table)
        store_b.replicate_table(keys_b.table)
        token = keys_a.add_key(KeyPermissions("ana")).encode()
        await store_a.set_drain(("big", None), "fan")
        await wait_until(
            lambda: store_b.drains == {("big", None): "fan"} and keys_b.find_caller(token)
        )
        keys_b.revoke_key("ana")
        await store_b.set_drain(("big", None), None)
        await wait_until(lambda: not store_a.drains and not keys_a.find_caller(token))

    async def test_a_cancelled_lease_holds_nothing(self):
        store_a, store_b = await self.open_two_stores()
        (await store_a.acquire_lease(SINGLE_SLOT_LIMITS))()
        pending_lease = Deferred.fromCoroutine(store_a.acquire_lease(SINGLE_SLOT_LIMITS))
        pending_lease.cancel()
        self.failureResultOf(pending_lease, CancelledError)
        assert await self.wait_for_lease(store_b)

    async def test_limits_are_enforced_after_valkey_restarts_empty(self):
        store_a, store_b = await self.open_two_stores()
        release = await store_a.acquire_lease(SINGLE_SLOT_LIMITS)
        await store_a.reserve_budget("cloud", 1, 1)
        await store_a.set_drain(("big", None), "fan")
        self.recovery_patch.restore()
        self.valkey.stop_server()
        for operation in (
            store_b.acquire_lease({"free": 5}),
            store_b.reserve_budget("other", 0.1, 1),
            store_b.set_drain(("x", "y"), "z"),
        ):
            assert (await self.expect_error(operation)).code == "cluster_unavailable"
        self.valkey.start_server()
        new_store = self.open_store("c")
        assert await new_store.acquire_lease(SINGLE_SLOT_LIMITS) is None
        await self.expect_error(new_store.reserve_budget("cloud", 0.1, 1))
        assert new_store.drains == {("big", None): "fan", ("x", "y"): "z"}
        release()
        assert await self.wait_for_lease(new_store)

    async def test_limits_are_enforced_after_valkey_is_suspended_past_the_lease(self):
        store_a, store_b = await self.open_two_stores()
        await store_a.acquire_lease(SINGLE_SLOT_LIMITS)
        self.recovery_patch.restore()
        self.valkey.send_signal(signal.SIGSTOP)
        suspended_at = time.monotonic()
        error = await self.expect_error(store_b.acquire_lease(SINGLE_SLOT_LIMITS))
        assert error.code == "cluster_unavailable"
        await wait_until(lambda: time.monotonic() > suspended_at + 2.1)
        self.valkey.send_signal(signal.SIGCONT)
        await wait_until(lambda: store_b.is_reachable)
        assert await store_b.acquire_lease(SINGLE_SLOT_LIMITS) is None

    async def test_a_partitioned_gateway_acquires_nothing_and_restores_its_counts_later(self):
        unix_cluster = ClusterConfig(valkey_url=f"unix://{self.socket_path}", lease_s=1)
        store_a = self.open_store("a", unix_cluster, lambda: {"member": 1})
        store_b = self.open_store("b")
        release = await store_a.acquire_lease(SINGLE_SLOT_LIMITS)
        await store_a.reserve_budget("cloud", 1, 1)
        await wait_until(lambda: store_b.get_remote_load("member"))
        moved_socket_path = self.socket_path.rename(self.directory / "moved_socket_path")
        self.valkey.disconnect_clients()
        await wait_until(lambda: store_b.is_reachable and not store_b.get_remote_load("member"))
        error = await self.expect_error(store_a.acquire_lease({"other": 9}))
        assert error.code == "cluster_unavailable"
        error = await self.expect_error(store_b.reserve_budget("cloud", 0.1, 1))
        assert error.code == "budget_exhausted"
        moved_socket_path.rename(self.socket_path)
        await wait_until(lambda: store_b.get_remote_load("member"))
        assert await store_b.acquire_lease(SINGLE_SLOT_LIMITS) is None
        release()
        assert await self.wait_for_lease(store_b)


class ValkeyConnectionTests(LimitStoreTestCase):
    def start_valkey(self, *options):
        valkey = ValkeyServer(self.directory, *options)
        self.addCleanup(valkey.stop_server)
        return valkey

    async def test_a_password_a_database_and_a_unix_socket(self):
        path = self.directory / "v.sock"
        valkey = self.start_valkey("--requirepass", "sesame", "--unixsocket", path)
        set_environment_variable(self, "TEST_VALKEY", "sesame")
        urls = (f"{valkey.url}/0", f"{valkey.url}/3", f"unix://{path}")
        database_0_store, database_3_store, unix_store = (
            self.open_store(str(index), ClusterConfig(valkey_url=url, auth_env="TEST_VALKEY"))
            for index, url in enumerate(urls)
        )
        assert await database_0_store.acquire_lease(SINGLE_SLOT_LIMITS)
        assert await database_3_store.acquire_lease(SINGLE_SLOT_LIMITS)
        assert await unix_store.acquire_lease(SINGLE_SLOT_LIMITS) is None
        unauthenticated_store = self.open_store("s", ClusterConfig(valkey_url=valkey.url))
        error = await self.expect_error(unauthenticated_store.acquire_lease(SINGLE_SLOT_LIMITS))
        assert error.code == "cluster_unavailable"

    async def test_tls_needs_a_trusted_certificate(self):
        authority, port, pem = trustme.CA(), find_free_port(), self.directory / "server.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        authority.cert_pem.write_to_path(self.directory / "ca.pem")
        self.start_valkey(
            *("--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem),
            *("--tls-auth-clients", "no"),
        )
        cluster = ClusterConfig(valkey_url=f"valkeys://127.0.0.1:{port}")
        await self.expect_error(self.open_store("a", cluster).acquire_lease({"other": 1}))
        set_environment_variable(self, "SSL_CERT_FILE", str(self.directory / "ca.pem"))
        assert await self.open_store("b", cluster).acquire_lease(SINGLE_SLOT_LIMITS)

    def assert_url_rejected(self, url):
        with self.assertRaisesRegex(SetupError, "cluster.valkey_url"):
            self.open_store(cluster=ClusterConfig(valkey_url=url))

    def test_an_invalid_port_fails_startup(self):
        self.assert_url_rejected("valkey://127.0.0.1:99999")

    def test_a_non_numeric_database_fails_startup(self):
        self.assert_url_rejected("valkey://127.0.0.1/main")

    def test_a_missing_host_fails_startup(self):
        self.assert_url_rejected("valkey://:1")

    def test_an_unset_password_variable_fails_startup(self):
        with self.assertRaisesRegex(SetupError, "TEST_UNSET, which is not set"):
            self.open_store(
                cluster=ClusterConfig(valkey_url="unix:///nowhere", auth_env="TEST_UNSET")
            )
