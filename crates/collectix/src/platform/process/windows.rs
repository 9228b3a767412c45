//! Windows: a job object for each tree, which the system kills when its handle closes, however we die.
#![allow(unsafe_code)]

use std::os::windows::io::{AsRawHandle, HandleOrInvalid, OwnedHandle};
use std::process::ExitStatus;
use std::ptr::null;
use std::{fmt, io};

use tokio::process::{Child, Command};
use tokio::signal::windows::{CtrlBreak, CtrlC, ctrl_break, ctrl_c};
use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, TH32CS_SNAPTHREAD, THREADENTRY32, Thread32First, Thread32Next,
};
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation, SetInformationJobObject,
    TerminateJobObject,
};
use windows_sys::Win32::System::Threading::{
    CREATE_SUSPENDED, OpenThread, ResumeThread, THREAD_SUSPEND_RESUME,
};

use crate::platform::host::own;

/// `SO_REUSEADDR` would let any program take the port over, so listeners do not set it.
pub(crate) const CAN_SHARE_PORT: bool = false;

pub(crate) struct ProcessSpawner;

impl ProcessSpawner {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self)
    }

    /// The process runs only once it is in its job, so that no descendant can be born outside.
    pub(crate) fn spawn(&self, mut command: Command) -> io::Result<ProcessTree> {
        let job = create_job()?;
        let root = command.creation_flags(CREATE_SUSPENDED).kill_on_drop(true).spawn()?;
        let (id, handle) = root.id().zip(root.raw_handle()).expect("a child has both until it is waited for");
        // SAFETY: both handles are open.
        check(unsafe { AssignProcessToJobObject(job.as_raw_handle(), handle) })?;
        resume(id)?;
        Ok(ProcessTree { root, job })
    }
}

fn create_job() -> io::Result<OwnedHandle> {
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
    let (class, size) = (JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
    // SAFETY: the job is new, and the limits are of that class and size.
    unsafe {
        let job = own(CreateJobObjectW(null(), null()))?;
        check(SetInformationJobObject(job.as_raw_handle(), class, (&raw const limits).cast(), size))?;
        Ok(job)
    }
}

/// The standard library keeps a child's first thread to itself, so it is looked up.
fn resume(process: u32) -> io::Result<()> {
    let mut entry = THREADENTRY32 { dwSize: size_of::<THREADENTRY32>() as u32, ..Default::default() };
    // SAFETY: each handle is new, and the entry states its size.
    unsafe {
        let threads = HandleOrInvalid::from_raw_handle(CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0));
        let threads = OwnedHandle::try_from(threads).map_err(|_| io::Error::last_os_error())?;
        check(Thread32First(threads.as_raw_handle(), &mut entry))?;
        while entry.th32OwnerProcessID != process {
            check(Thread32Next(threads.as_raw_handle(), &mut entry))?;
        }
        let thread = own(OpenThread(THREAD_SUSPEND_RESUME, 0, entry.th32ThreadID))?;
        check((ResumeThread(thread.as_raw_handle()) != u32::MAX).into())
    }
}

fn check(has_succeeded: i32) -> io::Result<()> {
    if has_succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// A process and all its descendants.
pub(crate) struct ProcessTree {
    pub(crate) root: Child,
    job: OwnedHandle,
}

impl ProcessTree {
    /// There is no way to ask a process to stop, but the console sends its Ctrl-C to the ranks as well.
    pub(crate) fn signal(&mut self, signal: Signal) {
        if signal != Signal::INTERRUPT {
            // SAFETY: the handle is open. The job may well be empty by now.
            unsafe { TerminateJobObject(self.job.as_raw_handle(), signal.exit_code().into()) };
        }
    }
}

/// Once these are dropped, the keys end this process again.
pub(crate) struct Interrupts(CtrlC, CtrlBreak);

impl Interrupts {
    pub(crate) fn catch() -> io::Result<Self> {
        Ok(Self(ctrl_c()?, ctrl_break()?))
    }

    pub(crate) async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.0.recv() => Signal::INTERRUPT,
            _ = self.1.recv() => Signal::INTERRUPT,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signal(u8);

impl Signal {
    pub(crate) const INTERRUPT: Self = Self(2);
    pub(crate) const KILL: Self = Self(9);
    pub(crate) const TERMINATE: Self = Self(15);

    /// Every process ends with an exit code, even a killed one.
    pub(crate) fn that_caused(_: ExitStatus) -> Option<Self> {
        None
    }

    pub(crate) fn can_be_a_reaction(self) -> bool {
        false
    }

    pub(crate) fn exit_code(self) -> u8 {
        128 | self.0
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::INTERRUPT { f.write_str("Ctrl-C") } else { write!(f, "signal {}", self.0) }
    }
}
