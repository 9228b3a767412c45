//! Joins through one of PyTorch's stores. The thread that waits for the join makes every call of the store.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use collectix::store::Store;
use collectix::{Builder, Group};
use flume::Sender;
use futures::FutureExt;
use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::SIGNAL_INTERVAL;
use crate::error::{Legend, translate};

/// It fails only with an exception that must end the join, such as a `KeyboardInterrupt`.
type StoreCall = Box<dyn FnOnce(&Bound<PyAny>) -> PyResult<()> + Send>;

struct Proxy(Sender<StoreCall>);

pub fn join(store: &Bound<PyAny>, builder: Builder, legend: &Legend) -> PyResult<Group> {
    let (py, (sender, calls)) = (store.py(), flume::unbounded());
    let proxy = Arc::new(Proxy(sender));
    let waker = Waker::from(Arc::clone(&proxy));
    let mut work = builder.store(proxy).init();
    loop {
        if let Poll::Ready(result) = work.poll_unpin(&mut Context::from_waker(&waker)) {
            return result.map_err(|error| translate(&error, legend));
        }
        if let Ok(call) = py.detach(|| calls.recv_timeout(SIGNAL_INTERVAL)) {
            call(store)?;
        }
        py.check_signals()?;
    }
}

impl Wake for Proxy {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(Box::new(|_| Ok(())));
    }
}

impl Proxy {
    fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Bound<PyAny>) -> PyResult<T> + Send + 'static,
    ) -> io::Result<T> {
        let (reply, answer) = flume::bounded(1);
        let _ = self.0.send(Box::new(move |store| match question(store) {
            Err(error) if !error.is_instance_of::<PyException>(store.py()) => Err(error),
            result => {
                let _ = reply.send(result.map_err(|error| io::Error::other(error.to_string())));
                Ok(())
            }
        }));
        // A call that is queued when the join is given up stays in the channel, unanswered.
        while !self.0.is_disconnected() {
            if let Ok(answer) = answer.recv_timeout(SIGNAL_INTERVAL) {
                return answer;
            }
        }
        Err(io::Error::other("the join was given up"))
    }

    /// Calls a method of the store.
    fn call<A, T>(&self, method: &'static str, arguments: A) -> io::Result<T>
    where
        A: for<'py> PyCallArgs<'py> + Send + 'static,
        T: for<'py> FromPyObjectOwned<'py> + Send + 'static,
    {
        self.ask(move |store| store.call_method1(method, arguments)?.extract().map_err(Into::into))
    }

    fn write(&self, method: &'static str, key: &str, value: &[u8]) -> io::Result<()> {
        let arguments = (key.to_owned(), value.to_vec());
        self.ask(move |store| store.call_method1(method, arguments).map(drop))
    }
}

impl Store for Proxy {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.write("set", key, value)
    }

    /// PyTorch's own would block for a missing key.
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.check(&[key])?.then(|| self.call("get", (key.to_owned(),))).transpose()
    }

    fn add(&self, key: &str, delta: i64) -> io::Result<i64> {
        self.call("add", (key.to_owned(), delta))
    }

    fn append(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.write("append", key, value)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> io::Result<Vec<u8>> {
        self.call("compare_set", (key.to_owned(), expected.to_vec(), desired.to_vec()))
    }

    fn check(&self, keys: &[&str]) -> io::Result<bool> {
        self.call("check", (Vec::from_iter(keys.iter().copied().map(str::to_owned)),))
    }

    fn delete(&self, key: &str) -> io::Result<bool> {
        self.call("delete_key", (key.to_owned(),))
    }

    fn num_keys(&self) -> io::Result<usize> {
        self.call("num_keys", ())
    }
}
