//! On Windows, links the one part of the C runtime that the system does not have.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(windows)]
    static_vcruntime::metabuild();
}
