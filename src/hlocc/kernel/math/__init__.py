"""The math library: functions of a builder and f32 or f64 values of any width. docs/numerics.md has the bounds."""
