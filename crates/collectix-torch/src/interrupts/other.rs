//! Here only the main thread sees a Ctrl-C.

#[pyo3::pyfunction]
pub fn count_interrupts(_start: bool) -> usize {
    0
}
