//! Turns the declarations in `sys` into static assertions, and has a C compiler check them against rdma-core's header.

use std::ffi::{c_char, c_void};
use std::io::Write;
use std::process::{Command, Stdio};

use super::sys;

/// How C spells a type.
pub trait CType {
    fn spelling() -> String;
}

macro_rules! spellings {
    ($($type:ty => $spelling:literal),*) => {
        $(impl CType for $type {
            fn spelling() -> String {
                $spelling.to_owned()
            }
        })*
    };
}

spellings!(() => "void", c_void => "void", u8 => "uint8_t", i8 => "int8_t", u16 => "uint16_t", i32 => "int");
spellings!(u32 => "uint32_t", u64 => "uint64_t", usize => "size_t", *const c_char => "const char *");
spellings!(sys::_compat_ibv_port_attr => "struct _compat_ibv_port_attr");

impl<T: CType> CType for *mut T {
    fn spelling() -> String {
        format!("{} *", T::spelling())
    }
}

impl<T: CType> CType for Option<T> {
    fn spelling() -> String {
        T::spelling()
    }
}

impl<T: CType, const N: usize> CType for [T; N] {
    fn spelling() -> String {
        format!("{}[{N}]", T::spelling())
    }
}

macro_rules! function_spellings {
    ($(($($argument:ident),*)),*) => {
        $(impl<R: CType, $($argument: CType),*> CType for unsafe extern "C" fn($($argument),*) -> R {
            fn spelling() -> String {
                let arguments: &[String] = &[$($argument::spelling()),*];
                let list = if arguments.is_empty() { "void".to_owned() } else { arguments.join(", ") };
                format!("{} (*)({list})", R::spelling())
            }
        })*
    };
}

function_spellings!((), (A), (A, B), (A, B, C), (A, B, C, D), (A, B, C, D, E), (A, B, C, D, E, F));

pub fn has_type<T: CType>(expression: &str) -> String {
    format!("__builtin_types_compatible_p(__typeof__({expression}), {})", T::spelling())
}

pub fn size<S: CType>(extent: &str) -> String {
    let (name, size, alignment) = (S::spelling(), size_of::<S>(), align_of::<S>());
    match extent {
        "whole" => format!("sizeof({name}) == {size} && _Alignof({name}) == {alignment}"),
        _ => format!("sizeof({name}) >= {size}"),
    }
}

/// A field that is not used needs no check, since the offsets of the later ones show that its size is right.
pub fn field<S: CType, F: CType>(path: &str, offset: usize) -> Option<String> {
    let (name, member) = (S::spelling(), format!("(({} *)0)->{path}", S::spelling()));
    // C has three types of `char`, so an array is compared by its size.
    let is_alike = match F::spelling().ends_with(']') {
        true => format!("sizeof({member}) == {}", size_of::<F>()),
        false => has_type::<F>(&member),
    };
    (!path.starts_with('_')).then(|| format!("offsetof({name}, {path}) == {offset} && {is_alike}"))
}

/// Compiles C with the header, and returns the compiler's output or its complaints.
fn compile(mode: &str, code: &str) -> Result<String, String> {
    let mut compiler = Command::new("cc")
        .args([mode, "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    write!(compiler.stdin.take().unwrap(), "#include <stddef.h>\n#include <infiniband/verbs.h>\n{code}")
        .unwrap();
    let output = compiler.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn verify(checks: &[String]) -> Result<String, String> {
    let assertions = checks.iter().map(|check| format!("_Static_assert({check}, \"{check}\");\n"));
    compile("-fsyntax-only", &String::from_iter(assertions))
}

#[test]
#[ignore = "needs a C compiler and rdma-core's headers: scripts/test-rdma"]
fn the_declarations_match_the_header() {
    let checks = [sys::constant_checks(), sys::struct_checks(), sys::function_checks()].concat();
    verify(&checks).unwrap_or_else(|complaints| panic!("{complaints}"));
    println!("all {} declarations match", checks.len());
}

#[test]
#[ignore = "needs a C compiler and rdma-core's headers: scripts/test-rdma"]
fn a_wrong_offset_type_or_signature_is_found() {
    assert!(verify(&[field::<sys::ibv_sge, u32>("lkey", 12).unwrap()]).is_ok());
    for wrong in [
        field::<sys::ibv_sge, u32>("lkey", 8).unwrap(),
        field::<sys::ibv_sge, u16>("lkey", 12).unwrap(),
        has_type::<unsafe extern "C" fn(*mut sys::ibv_cq) -> i32>("&ibv_destroy_qp"),
    ] {
        assert!(verify(&[wrong]).is_err());
    }
}

#[test]
#[ignore = "needs a C compiler and rdma-core's headers: scripts/test-rdma"]
fn the_inline_functions_only_call_the_table() {
    let header = String::from_iter(compile("-E", "").unwrap().lines().filter(|line| !line.starts_with('#')));
    for (name, object) in
        [("poll_cq", "cq"), ("req_notify_cq", "cq"), ("post_send", "qp"), ("post_recv", "qp")]
    {
        let (_, definition) = header.split_once(&format!("static inline int ibv_{name}(")).unwrap();
        let (_, body) = definition.split_once('{').unwrap();
        assert!(
            body.trim_start().starts_with(&format!("return {object}->context->ops.{name}({object},")),
            "{name}"
        );
    }
}
