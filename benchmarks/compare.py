"""This library and each peer on the same workload, in alternating rounds."""

import argparse
import itertools
import statistics

from benchmarks.measure import Measurement
from benchmarks.workloads import (
    Workload,
    create_gpu_workloads,
    create_main_workloads,
    create_network_workloads,
    create_sac_workloads,
)
from hybrid_search.analysis.tables import to_markdown

WORKLOAD_FACTORIES = {
    "main": create_main_workloads,
    "networks": create_network_workloads,
    "sac": create_sac_workloads,
    "gpu": create_gpu_workloads,
}

# A peer that is slower by more than this factor is timed once, since it dominates the total time.
_MAX_REPEATED_SLOWDOWN = 4


def _get_speed(workload: Workload, measurement: Measurement) -> float:
    return 1 / measurement.seconds if workload.is_whole_command else measurement.rate


def _format_median(workload: Workload, measurements: list[Measurement]) -> str:
    speed = statistics.median(_get_speed(workload, measurement) for measurement in measurements)
    return f"{1 / speed:.1f} s" if workload.is_whole_command else f"{speed:,.0f}/s"


def _format_row(
    workload: Workload,
    peer_name: str,
    measurements: list[Measurement],
    peer_measurements: list[Measurement],
) -> dict[str, str]:
    ratios = [
        _get_speed(workload, measurement) / _get_speed(workload, peer_measurement)
        for measurement, peer_measurement in zip(measurements, peer_measurements, strict=False)
    ]
    peak_mb = max(measurement.peak_mb for measurement in measurements)
    peer_peak_mb = max(measurement.peak_mb for measurement in peer_measurements)
    return {
        "Work": workload.name,
        "Peer": peer_name,
        "Ours": _format_median(workload, measurements),
        "Theirs": _format_median(workload, peer_measurements),
        "Ratio": f"{statistics.median(ratios):.2f}x",
        "Range": f"{min(ratios):.2f}–{max(ratios):.2f}" if len(ratios) > 1 else "one round",
        "Peak MB, ours / theirs": f"{peak_mb:.0f} / {peer_peak_mb:.0f}",
    }


def compare_with_peers(workload: Workload, round_count: int) -> list[dict[str, str]]:
    """Measure a workload in `round_count` alternating rounds, and return a row for each peer."""
    # A rate excludes start-up. A whole command includes it, so its caches are filled first.
    if workload.is_whole_command:
        for benchmark in (workload.benchmark, *itertools.chain(*workload.peers.values())):
            benchmark()

    measurements: list[Measurement] = []
    measurements_by_peer: dict[str, list[Measurement]] = {name: [] for name in workload.peers}
    configurations_by_peer = dict(workload.peers)
    for _ in range(round_count):
        measurements.append(workload.benchmark())
        first_speed = _get_speed(workload, measurements[0])
        for peer_name, peer_measurements in measurements_by_peer.items():
            if peer_measurements:
                first_peer_speed = _get_speed(workload, peer_measurements[0])
                if first_speed > _MAX_REPEATED_SLOWDOWN * first_peer_speed:
                    continue
            results = {benchmark: benchmark() for benchmark in configurations_by_peer[peer_name]}
            fastest = max(results, key=lambda benchmark: _get_speed(workload, results[benchmark]))
            configurations_by_peer[peer_name] = [fastest]
            peer_measurements.append(results[fastest])
    return [
        _format_row(workload, peer_name, measurements, peer_measurements)
        for peer_name, peer_measurements in measurements_by_peer.items()
    ]


def main() -> None:
    """Run the selected workloads, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--only", help="names of workloads, separated by commas")
    parser.add_argument("--kind", choices=list(WORKLOAD_FACTORIES), default="main")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    create_workloads = WORKLOAD_FACTORIES[arguments.kind]
    workloads = {workload.name: workload for workload in create_workloads(arguments.peers)}
    selected_names = arguments.only.split(",") if arguments.only else list(workloads)
    for name in selected_names:
        if name not in workloads:
            parser.error(f"unknown workload {name}; choose from {', '.join(workloads)}")

    table = []
    for name in selected_names:
        for row in compare_with_peers(workloads[name], arguments.rounds):
            print(*row.values(), sep="  ", flush=True)
            table.append(row)
    print("\n" + to_markdown(table))


if __name__ == "__main__":
    main()
