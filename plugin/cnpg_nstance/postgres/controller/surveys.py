"""Asking a Cluster's instances where their WAL is, in the background, when a plan calls for it."""

import asyncio
from collections.abc import Awaitable, Callable

import aiohttp
from msgspec.structs import replace

from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.cnpg.status import STATUS_PATH, STATUS_PORT, Answer, Survey, read_answer
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.postgres.controller.caches import Key
from cnpg_nstance.postgres.controller.dry_run import why_refused
from cnpg_nstance.postgres.plan.model.actions import Questions
from cnpg_nstance.telemetry import metrics

# Gets a pod's answer from its address. Raises OSError if there is none.
Fetch = Callable[[str], Awaitable[bytes]]

TIMEOUT = aiohttp.ClientTimeout(total=5, connect=2)
# A replica that lacks what the primary has just written is asked again after these pauses, a second in all.
CATCH_UP_PAUSES = (0.05, 0.15, 0.3, 0.5)
_NOT_ASKED = Survey()


async def fetch_status(address: str) -> bytes:
    """The certificate is not checked: only the Cluster's own CA signs it, whose Secret we may not read."""
    return await fetch("https", address, STATUS_PORT, STATUS_PATH)


async def fetch(scheme: str, address: str, port: int, path: str) -> bytes:
    host = f"[{address}]" if ":" in address else address
    url = f"{scheme}://{host}:{port}{path}"
    try:
        async with (
            aiohttp.ClientSession(timeout=TIMEOUT, raise_for_status=True) as session,
            session.get(url, ssl=False, allow_redirects=False) as response,
        ):
            return await response.read()
    except aiohttp.ClientResponseError as error:
        raise OSError(f"it answers HTTP {error.status}") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise OSError(f"its port {port} cannot be reached") from error


class Surveys:
    def __init__(
        self, api: KubeApi, fetch: Fetch, clock: Callable[[], float], answered: Callable[[Key], None]
    ) -> None:
        self._api, self._fetch, self._clock, self._answered = api, fetch, clock, answered
        self._latest: dict[Key, Survey] = {}
        self._running: dict[Key, asyncio.Task[None]] = {}

    def of(self, key: Key) -> Survey:
        return self._latest.get(key, _NOT_ASKED)

    def start(self, key: Key, questions: Questions) -> None:
        """Unless one is under way. Its end brings a new plan, which asks again if it has to."""
        if key not in self._running:
            self._running[key] = asyncio.create_task(self._run(key, questions))

    def forget_before(self, moment: float) -> None:
        self._latest = {key: survey for key, survey in self._latest.items() if survey.at >= moment}

    async def cancel_all(self) -> None:
        tasks = list(self._running.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run(self, key: Key, questions: Questions) -> None:
        began, uids = self._clock(), [pod.meta.uid for pod in questions.next_pods]
        try:
            answers, refusals = await asyncio.gather(
                self._ask_all(questions),
                asyncio.gather(
                    *(why_refused(self._api, pod, questions.cluster) for pod in questions.next_pods)
                ),
            )
            by_pod = dict(zip(uids, refusals, strict=True))
            self._latest[key] = Survey(self._clock(), began, questions.current_primary, answers, by_pod)
        finally:
            del self._running[key]
        self._answered(key)

    async def _ask_all(self, questions: Questions) -> dict[str, Answer]:
        primary = questions.primary
        answers = {primary.instance: await self._ask(primary)} if primary else {}
        written = answers[primary.instance].lsn if primary else 0
        heard = await asyncio.gather(*(self._follow(pod, written) for pod in questions.replicas))
        return answers | {pod.instance: each for pod, each in zip(questions.replicas, heard, strict=True)}

    async def _follow(self, replica: Pod, written: int) -> Answer:
        answer = await self._ask(replica)
        for pause in CATCH_UP_PAUSES:
            if answer.lsn >= written or not answer.receiving:
                break
            await asyncio.sleep(pause)
            later = await self._ask(replica)
            answer = replace(later, advancing=later.lsn > answer.lsn)
        return answer

    async def _ask(self, pod: Pod) -> Answer:
        try:
            answer = read_answer(await self._fetch(pod.ip), pod.instance, pod.meta.uid)
        except OSError as error:
            answer = Answer(pod.meta.uid, error=str(error))
        except ValueError:
            answer = Answer(pod.meta.uid, error="its answer cannot be read")
        if pod.ready:
            metrics.INSTANCE_QUERIES.labels("unreachable" if answer.error else "answered").inc()
        return replace(answer, was_ready=pod.ready)
