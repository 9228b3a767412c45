//! Finds the line of the user's program that made a call, for errors and flight records.

use std::sync::LazyLock;

use collectix::untyped::SourceLine;
use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;
use rustc_hash::FxHashMap;

pub struct Origin {
    /// The innermost line on this thread's stack that is neither PyTorch's nor this package's.
    pub line: &'static SourceLine,
    /// The call came through one of the functions of `torch.distributed`, not straight from a group's method.
    pub is_wrapped: bool,
}

/// An instruction that has led to a call.
#[derive(Clone, Copy)]
struct Site {
    owner: Owner,
    /// The library keeps references to lines for good, so a line is never freed.
    line: &'static SourceLine,
}

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Collectix,
    /// The module that holds `all_reduce` and its like.
    Wrappers,
    Torch,
    Program,
}

/// By the address of their code object and their offset in it. Holding the code keeps its address from being reused.
type Sites = FxHashMap<(usize, isize), (Site, Py<PyAny>)>;

/// The modules whose context managers and decorators PyTorch puts around its functions.
const WRAPPING_MODULES: [&str; 4] = ["contextlib", "typing_extensions", "warnings", "_py_warnings"];

static SITES: LazyLock<Mutex<Sites>> = LazyLock::new(Mutex::default);

pub fn origin(py: Python) -> PyResult<Origin> {
    static GET_FRAME: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (mut frame, mut is_wrapped) = (GET_FRAME.import(py, "sys", "_getframe")?.call0()?, None);
    loop {
        let Site { owner, line } = site(&frame)?;
        if owner != Owner::Collectix {
            is_wrapped.get_or_insert(owner == Owner::Wrappers);
        }
        match (owner != Owner::Program).then(|| frame.getattr(intern!(py, "f_back"))).transpose()? {
            Some(caller) if !caller.is_none() => frame = caller,
            _ => return Ok(Origin { line, is_wrapped: is_wrapped == Some(true) }),
        }
    }
}

/// Python finds a line by scanning its function's table, so each site is worked out only once.
fn site(frame: &Bound<PyAny>) -> PyResult<Site> {
    let py = frame.py();
    let code = frame.getattr(intern!(py, "f_code"))?;
    let key = (code.as_ptr().addr(), frame.getattr(intern!(py, "f_lasti"))?.extract()?);
    if let Some(&(site, _)) = SITES.lock().get(&key) {
        return Ok(site);
    }
    let file = text(&code, "co_filename")?;
    let number: Option<u32> = frame.getattr("f_lineno")?.extract()?;
    let site =
        Site { owner: owner(py, &file)?, line: Box::leak(Box::new(SourceLine(file, number.unwrap_or(0)))) };
    Ok(SITES.lock().entry(key).or_insert((site, code.unbind())).0)
}

fn owner(py: Python, file: &str) -> PyResult<Owner> {
    let file_of = |module: &str| text(py.import(module)?.as_any(), "__file__");
    let is_in = |package| {
        PyResult::Ok(file.starts_with(file_of(package)?.trim_end_matches(|c| !std::path::is_separator(c))))
    };
    Ok(if is_in("collectix")? {
        Owner::Collectix
    } else if file == file_of("torch.distributed.distributed_c10d")? {
        Owner::Wrappers
    } else if is_in("torch")?
        || WRAPPING_MODULES.iter().any(|module| file_of(module).is_ok_and(|own| own == file))
    {
        Owner::Torch
    } else {
        Owner::Program
    })
}

fn text(object: &Bound<PyAny>, attribute: &str) -> PyResult<String> {
    Ok(object.getattr(attribute)?.cast::<PyString>()?.to_string_lossy().into_owned())
}
