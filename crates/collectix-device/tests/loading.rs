//! Finding the library. A process loads it only once, so each case runs in a child.
#![cfg(not(feature = "hip-rs"))]

use std::ffi::OsStr;
use std::process::Command;

use collectix_device::ccl::CclKind;
use collectix_device::{Device, cuda, hip};
use collectix_gpu_emulator::library_path;

const CHILD: &str = "LOADING_TEST_CHILD";
/// A library that every such system has, and that is not HIP.
const SYSTEM_LIBRARY: &str = if cfg!(windows) {
    "kernel32.dll"
} else if cfg!(target_os = "macos") {
    "libSystem.dylib"
} else {
    "libm.so.6"
};

/// Runs the test called `name` again with these variables, and only there does `check`.
fn in_child(name: &str, variables: &[(&str, &OsStr)], check: impl FnOnce()) {
    if std::env::var_os(CHILD).is_some() {
        return check();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output =
        child.args(["--exact", name]).env(CHILD, "1").envs(variables.iter().copied()).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("ok. 1 passed") && output.stderr.is_empty(), "{text}\n{output:?}");
}

fn reason() -> String {
    assert!(!hip::is_available());
    assert_eq!(Device::hip(0).unwrap_err(), hip::probe().unwrap_err());
    hip::probe().unwrap_err().to_string()
}

#[test]
fn the_variable_names_the_library() {
    let path = library_path();
    in_child("the_variable_names_the_library", &[("COLLECTIX_HIP_LIBRARY", path.as_ref())], || {
        let info = hip::probe().unwrap();
        assert_eq!((&info.library, info.devices.len()), (&path, 2));
    });
}

#[test]
fn a_missing_library_is_named_and_the_answer_is_final() {
    let variables = [("COLLECTIX_HIP_LIBRARY", "no/such/library".as_ref())];
    in_child("a_missing_library_is_named_and_the_answer_is_final", &variables, || {
        assert!(reason().contains("no library could be loaded; tried\n  no/such/library: "), "{}", reason());
        assert_eq!(hip::use_library(library_path()).unwrap_err().to_string(), reason());
    });
}

#[test]
fn another_library_lacks_a_symbol() {
    in_child("another_library_lacks_a_symbol", &[("COLLECTIX_HIP_LIBRARY", SYSTEM_LIBRARY.as_ref())], || {
        assert_eq!(
            reason(),
            format!("HIP is not available: {SYSTEM_LIBRARY} lacks the symbol hipGetDeviceCount")
        );
    });
}

#[test]
fn a_runtime_may_have_no_device() {
    let path = library_path();
    let variables = [("COLLECTIX_HIP_LIBRARY", path.as_ref()), ("HIP_EMULATOR_DEVICES", "0".as_ref())];
    in_child("a_runtime_may_have_no_device", &variables, || {
        assert_eq!(reason(), format!("HIP is not available: {} found no device", path.display()));
    });
}

/// A library is asked for its devices only once it has shown every symbol.
#[test]
#[ignore = "needs a real HIP runtime and no GPU; scripts/test-hip runs it"]
fn a_real_runtime_has_every_symbol_and_no_device() {
    let library = std::env::var("EXPECTED_HIP").expect("EXPECTED_HIP names the library to be found");
    assert_eq!(reason(), format!("HIP is not available: {library} found no device"));
}

#[test]
fn a_library_that_is_absent_or_is_another_is_an_answer_and_prints_nothing() {
    let variables = [
        ("COLLECTIX_NCCL_LIBRARY", "no/such/library".as_ref()),
        ("COLLECTIX_RCCL_LIBRARY", SYSTEM_LIBRARY.as_ref()),
    ];
    in_child("a_library_that_is_absent_or_is_another_is_an_answer_and_prints_nothing", &variables, || {
        let [nccl, rccl] =
            [CclKind::Nccl, CclKind::Rccl].map(|kind| kind.library().err().unwrap().to_string());
        assert!(nccl.starts_with("NCCL is not available: no library could be loaded"), "{nccl}");
        assert_eq!(rccl, format!("RCCL is not available: {SYSTEM_LIBRARY} lacks the symbol ncclGetVersion"));
        assert_eq!(Device::cuda(0).err(), cuda::probe().err());
        assert_eq!(Device::cuda(0).is_ok(), cuda::is_available());
    });
}

#[test]
#[ignore = "needs NVIDIA's library; scripts/test-cuda runs it"]
fn the_real_nccl_has_every_symbol() {
    let library = CclKind::Nccl.library().unwrap().to_string();
    println!("{library}");
    assert!(library.starts_with("NCCL 2.") && library.contains("libnccl.so.2"));
}
