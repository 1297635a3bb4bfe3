"""The workloads that `benchmarks.compare` measures, each with our run and its peers."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.bare import measure_bare_stepping
from benchmarks.measure import (
    NO_EARLY_STOP,
    NO_EVALUATION,
    Measurement,
    measure_concurrently,
    measure_peer,
    measure_run,
    measure_sweep,
)
from hybrid_search._utils.resources import get_cpu_count

type Benchmark = Callable[[], Measurement]

FIVE_SEED_SWEEP = "-m algo=ppo seed=range(5) stop.target_return=null stop.max_iterations=300"
CLASSIC_PRESET = "preset=classic"
"""The settings that the peers support too."""
GYMNASIUM_ENV_IDS = {
    "hopper": "Hopper-v5",
    "cheetah": "HalfCheetah-v5",
    "ant": "Ant-v5",
    "lander": "LunarLanderContinuous-v3",
}
COMPILED_PENDULUM = (
    "env.id=examples.pendulum:CompiledPendulum-v0 preset=paper stop.max_env_steps=null "
    "eval.every_steps=null eval.episodes=1"
)
TENSOR_PENDULUM = "env.id=benchmarks.tensor_env:TensorPendulum-v0 stop.max_env_steps=null"
RECURRENT_PENDULUM = "env.id=experiments.tasks:PendulumNoVel-v0 network=gru"
NATURE_CNN_PONG = (
    "env.id=experiments.tasks:StackedPong-v0 network.convolutions=[[32,8,4],[64,4,2],[64,3,1]] "
    "network.encoder_dim=512 network.hidden=[]"
)
PYTHON_ENV = "env.id=benchmarks.python_env:Chain-v0"

# An iteration of the classic preset of SAC has 64 steps, and updates start after 100 steps.
_SAC_ITERATION_STEPS = 64
_SAC_WARMUP_ITERATIONS = 2
_SAC_PEER_SECONDS = 2

# The hybrids have no `classic` preset, so these overrides give them the PPO of that preset.
_CLASSIC_HYBRID = (
    "preset=tuned algo.batch_size=128 algo.epochs=10 algo.gamma=0.99 algo.gae_lambda=0.95 "
    "algo.reuse_rollouts=null algo.min_action_std=null algo.max_clip_fraction=null "
    "algo.gamma_warmup=null algo.lambda_warmup_steps=null algo.bound_coef=null "
    "algo.max_fitness_step_fraction=null optimizer.lr=1e-3 network.initial_std=1.0 "
    "network.input_gain=null network.critic_width=null network.critic_activation=null"
)
CLASSIC_ALGORITHMS = {
    "es": f"algo=es {CLASSIC_PRESET}",
    "es_ppo": (
        f"algo=es_ppo {_CLASSIC_HYBRID} algo.population=8 algo.sigma2=0.01 algo.num_envs=2 "
        "algo.keep_optimizer_state=false algo.apply_mean_update=false es_optimizer.lr=0.03"
    ),
    "max_ppo": (
        f"algo=max_ppo {_CLASSIC_HYBRID} algo.population=4 algo.sigma2=1e-4 algo.num_envs=8 "
        "algo.ppo_iterations=3"
    ),
    "alt_ppo": f"algo=alt_ppo {_CLASSIC_HYBRID} algo.population=8 es_optimizer.lr=2e-3",
}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One job, as this library and as each peer runs it.

    Attributes:
        name: The name that `--only` selects.
        benchmark: Measures this library.
        peers: The alternative configurations of each peer. The first round finds the fastest.
        is_whole_command: Whether the command's total time is compared, instead of its rate.
    """

    name: str
    benchmark: Benchmark
    peers: dict[str, list[Benchmark]]
    is_whole_command: bool = False


def _create_run_benchmark(
    overrides: str,
    *,
    core_count: int,
    iterations: int,
    warmup_iterations: int = 1,
    cooldown_iterations: int = 0,
) -> Benchmark:
    return partial(
        measure_run,
        f"{overrides} {NO_EARLY_STOP} stop.max_iterations={iterations}",
        core_count,
        warmup_iterations=warmup_iterations,
        cooldown_iterations=cooldown_iterations,
    )


def _create_peer_benchmarks(python: str, scripts: list[str], *, core_count: int) -> list[Benchmark]:
    return [partial(measure_peer, python, script, core_count) for script in scripts]


def _create_bare_benchmark(env_id: str, overrides: str, iterations: int) -> Benchmark:
    overrides = f"{overrides} {NO_EARLY_STOP} stop.max_iterations={iterations}"
    return partial(measure_bare_stepping, env_id, overrides, process_count=2)


def _create_rejax_workload(python: str, name: str, overrides: str, env_id: str) -> Workload:
    script = f"rejax_ppo.py steady 600 {env_id}"
    return Workload(
        name=name,
        benchmark=_create_run_benchmark(overrides, core_count=1, iterations=600),
        peers={"Rejax": _create_peer_benchmarks(python, [script], core_count=1)},
    )


def _create_evosax_workload(
    python: str, env_name: str, *, population: int, warmup_iterations: int, iterations: int
) -> Workload:
    overrides = f"algo=es algo.population={population}"
    if env_name == "Pendulum":
        overrides += f" {COMPILED_PENDULUM}"
    script = f"evosax_es.py {env_name}-v1 {population} {warmup_iterations} {iterations}"
    return Workload(
        name=f"es_{env_name.lower()}_k{population}",
        benchmark=_create_run_benchmark(
            overrides, core_count=1, iterations=iterations, warmup_iterations=warmup_iterations
        ),
        peers={"evosax + gymnax": _create_peer_benchmarks(python, [script], core_count=1)},
    )


def _create_paper_workloads(python: str) -> list[Workload]:
    """Create the workloads with the paper's settings, on CartPole and Pendulum."""
    create_evosax_workload = partial(_create_evosax_workload, python)
    sb3_benchmarks = _create_peer_benchmarks(python, ["sb3_ppo.py 40"], core_count=1)
    five_seed_scripts = [f"rejax_ppo.py {mode} 300 CartPole-v1" for mode in ("threads", "vmap")]
    return [
        _create_rejax_workload(python, "ppo_cartpole", "algo=ppo", "CartPole-v1"),
        Workload(
            name="ppo_gymnasiums_cartpole",
            benchmark=_create_run_benchmark(
                "algo=ppo env.backend=gymnasium", core_count=1, iterations=40
            ),
            peers={"Stable-Baselines3": sb3_benchmarks},
        ),
        Workload(
            name="ppo_cartpole_5_seeds",
            benchmark=partial(measure_sweep, FIVE_SEED_SWEEP, core_count=2),
            peers={"Rejax": _create_peer_benchmarks(python, five_seed_scripts, core_count=2)},
            is_whole_command=True,
        ),
        create_evosax_workload("CartPole", population=20, warmup_iterations=500, iterations=3000),
        create_evosax_workload("CartPole", population=1000, warmup_iterations=200, iterations=350),
        _create_rejax_workload(
            python, "ppo_pendulum", f"algo=ppo {COMPILED_PENDULUM}", "Pendulum-v1"
        ),
        create_evosax_workload("Pendulum", population=20, warmup_iterations=100, iterations=2000),
        create_evosax_workload("Pendulum", population=1000, warmup_iterations=5, iterations=80),
    ]


def _create_classic_ppo_workload(
    python: str, name: str, env_id: str, *, width: int = 64, iterations: int = 24
) -> Workload:
    """Compare PPO without evaluation. Each peer gets its fastest way to use two cores."""
    overrides = (
        f"algo=ppo {CLASSIC_PRESET} env.id={env_id} network.hidden=[{width},{width}] "
        f"{NO_EVALUATION}"
    )
    arguments = f"{env_id} {width} {iterations}"
    scripts_by_peer = {
        "RLtools": [f"rltools_ppo.py {arguments} {thread_count}" for thread_count in range(3)],
        "SBX": [f"sb3_classic.py sbx {arguments} {mode}" for mode in ("serial 1", "processes 1")],
        "Stable-Baselines3": [
            f"sb3_classic.py stable_baselines3 {arguments} {mode}"
            for mode in ("serial 1", "serial 2", "processes 1")
        ],
    }
    peers = {"bare stepping": [_create_bare_benchmark(env_id, overrides, iterations)]}
    for peer_name, scripts in scripts_by_peer.items():
        peers[peer_name] = _create_peer_benchmarks(python, scripts, core_count=2)
    benchmark = _create_run_benchmark(
        overrides,
        core_count=2,
        iterations=iterations + 1,
        warmup_iterations=2,
        cooldown_iterations=1,
    )
    return Workload(name=f"ppo_{name}", benchmark=benchmark, peers=peers)


def _create_classic_es_workload(name: str, env_id: str) -> Workload:
    overrides = f"algo=es {CLASSIC_PRESET} env.id={env_id} {NO_EVALUATION}"
    iterations = {"hopper": 14, "lander": 24}.get(name, 5)
    return Workload(
        name=f"es_{name}",
        benchmark=_create_run_benchmark(
            f"{overrides} workers=2", core_count=2, iterations=iterations, cooldown_iterations=1
        ),
        peers={"bare stepping": [_create_bare_benchmark(env_id, overrides, iterations)]},
    )


def _create_second_core_workload(name: str, overrides: str, iterations: int) -> Workload:
    """Compare two workers with one. Two concurrent runs give this machine's upper bound."""
    create_benchmark = partial(
        _create_run_benchmark, core_count=2, iterations=iterations + 1, cooldown_iterations=1
    )
    one_worker = create_benchmark(f"{overrides} {NO_EVALUATION} workers=1")
    return Workload(
        name=name,
        benchmark=create_benchmark(f"{overrides} {NO_EVALUATION} workers=2"),
        peers={
            "ours, workers=1": [one_worker],
            "two such runs at once": [partial(measure_concurrently, one_worker, one_worker)],
        },
    )


def create_main_workloads(python: str) -> list[Workload]:
    """Create the workloads of `--kind main`. `python` is the peers' interpreter."""
    workloads = _create_paper_workloads(python)
    for name, env_id in GYMNASIUM_ENV_IDS.items():
        workloads.append(_create_classic_ppo_workload(python, name, env_id))
    workloads.append(
        _create_classic_ppo_workload(python, "wide", "HalfCheetah-v5", width=256, iterations=12)
    )
    for name, env_id in GYMNASIUM_ENV_IDS.items():
        workloads.append(_create_classic_es_workload(name, env_id))
    workloads.append(
        Workload(
            name="es_walker",
            benchmark=_create_run_benchmark(
                "algo=es env=bipedal_walker", core_count=2, iterations=5
            ),
            peers={"EvoTorch": _create_peer_benchmarks(python, ["evotorch_es.py 5"], core_count=2)},
        )
    )
    wide_ppo = f"algo=ppo {CLASSIC_PRESET} env.id=HalfCheetah-v5 network.hidden=[256,256]"
    workloads.append(_create_second_core_workload("wide_cores", wide_ppo, iterations=30))
    for algorithm, iterations in {"es": 5, "es_ppo": 7, "max_ppo": 3, "alt_ppo": 30}.items():
        overrides = f"{CLASSIC_ALGORITHMS[algorithm]} {PYTHON_ENV}"
        workloads.append(_create_second_core_workload(f"{algorithm}_cores", overrides, iterations))
    return workloads


def _create_sac_workload(
    python: str,
    name: str,
    env_id: str,
    *,
    core_count: int,
    width: int = 256,
    batch_size: int = 256,
    step_count: int = 400,
) -> Workload:
    """Compare SAC with one update after each step. Each peer gets its fastest thread count."""
    overrides = (
        f"algo=sac {CLASSIC_PRESET} env.id={env_id} network.hidden=[{width},{width}] "
        f"algo.critic_hidden=[{width},{width}] algo.batch_size={batch_size} {NO_EVALUATION}"
    )

    def create_benchmark(overrides: str, step_count: int) -> Benchmark:
        return _create_run_benchmark(
            overrides,
            core_count=core_count,
            iterations=_SAC_WARMUP_ITERATIONS + math.ceil(step_count / _SAC_ITERATION_STEPS) + 1,
            warmup_iterations=_SAC_WARMUP_ITERATIONS,
            cooldown_iterations=1,
        )

    arguments = f"{env_id} {width} {batch_size} {_SAC_PEER_SECONDS}"
    thread_counts = range(1, core_count + 1)
    scripts_by_peer = {
        "RLtools": [f"rltools_sac.py {arguments} {count}" for count in thread_counts],
        "SBX": [f"sb3_sac.py sbx {arguments} 1"],
        "Stable-Baselines3": [
            f"sb3_sac.py stable_baselines3 {arguments} {count}" for count in thread_counts
        ],
    }
    peers = {
        peer_name: _create_peer_benchmarks(python, scripts, core_count=core_count)
        for peer_name, scripts in scripts_by_peer.items()
    }
    peers["ours, compile=false"] = [create_benchmark(f"{overrides} compile=false", 100)]
    return Workload(name=name, benchmark=create_benchmark(overrides, step_count), peers=peers)


def create_sac_workloads(python: str) -> list[Workload]:
    """Create the workloads of `--kind sac`. `python` is the peers' interpreter."""
    create_workload = partial(_create_sac_workload, python)
    workloads = [
        create_workload(f"{name}_{core_count}", env_id, core_count=core_count)
        for name, env_id in {"pendulum": "Pendulum-v1", "cheetah": "HalfCheetah-v5"}.items()
        for core_count in (1, 2)
    ]
    small_workload = create_workload(
        "small_1", "Pendulum-v1", core_count=1, width=64, batch_size=128, step_count=2000
    )
    return [*workloads, small_workload]


def _create_network_workload(
    python: str,
    name: str,
    peer_name: str,
    overrides: str,
    *,
    device: str,
    iterations: int,
    peer_iterations: int,
) -> Workload:
    """Compare PPO without evaluation. The peer gets its fastest way to use the cores."""
    core_count = get_cpu_count() if device == "cuda" else 2
    thread_counts = (1,) if device == "cuda" else (2, 1)
    scripts = [
        f"sb3_networks.py {name} {peer_iterations} {thread_count} {mode} {device}"
        for thread_count, mode in itertools.product(thread_counts, ("processes", "serial"))
    ]
    benchmark = _create_run_benchmark(
        f"algo=ppo {CLASSIC_PRESET} {overrides} {NO_EVALUATION} device={device}",
        core_count=core_count,
        iterations=iterations,
        cooldown_iterations=1,
    )
    peer_benchmarks = _create_peer_benchmarks(python, scripts, core_count=core_count)
    return Workload(name=f"ppo_{name}", benchmark=benchmark, peers={peer_name: peer_benchmarks})


def create_network_workloads(python: str) -> list[Workload]:
    """Create the workloads of `--kind networks`. `python` is the peers' interpreter."""
    create_workload = partial(_create_network_workload, python, device="cpu")
    return [
        create_workload(
            "recurrent", "RecurrentPPO", RECURRENT_PENDULUM, iterations=20, peer_iterations=3
        ),
        create_workload(
            "masked", "MaskablePPO", "env.id=Taxi-v4", iterations=40, peer_iterations=6
        ),
        create_workload("pong", "CnnPolicy", NATURE_CNN_PONG, iterations=5, peer_iterations=3),
    ]


def _create_gpu_es_workload(python: str, population: int) -> Workload:
    core_count = get_cpu_count()
    benchmark = _create_run_benchmark(
        f"algo=es {CLASSIC_PRESET} {TENSOR_PENDULUM} algo.population={population} "
        f"{NO_EVALUATION} device=cuda",
        core_count=core_count,
        iterations=22,
        warmup_iterations=2,
        cooldown_iterations=1,
    )
    script = f"evotorch_gpu.py {population} 12"
    return Workload(
        name=f"es_k{population}",
        benchmark=benchmark,
        peers={"EvoTorch": _create_peer_benchmarks(python, [script], core_count=core_count)},
    )


def create_gpu_workloads(python: str) -> list[Workload]:
    """Create the workloads of `--kind gpu`. `python` is the peers' interpreter."""
    create_workload = partial(_create_network_workload, python, device="cuda")
    return [
        create_workload("pong", "CnnPolicy", NATURE_CNN_PONG, iterations=16, peer_iterations=5),
        create_workload(
            "recurrent", "RecurrentPPO", RECURRENT_PENDULUM, iterations=20, peer_iterations=3
        ),
        _create_gpu_es_workload(python, population=1000),
        _create_gpu_es_workload(python, population=16_000),
    ]
