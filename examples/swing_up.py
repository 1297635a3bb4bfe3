"""A classical controller for Pendulum-v1, to compare trained policies with."""


def compute_torque(observation):
    """Pump energy into the pendulum until it is nearly upright, and then balance it."""
    cos_angle, sin_angle, velocity = observation
    if cos_angle > 0.9:
        return -10 * sin_angle - 2 * velocity
    missing_energy = 15 * (1 - cos_angle) - velocity**2 / 2
    return missing_energy * velocity
