//! A pipeline-parallel service under tokio.
//!
//! ```text
//! cargo run --release --example service      # ends on Ctrl-C or SIGTERM
//! ```
//!
//! Rank 0 is the front end. It takes requests at irregular times, and passes each to rank 1. Every other rank is a stage,
//! which applies its layer and passes the request on, and the last passes it back to rank 0. The service idles for longer
//! than its timeout, cancels a request whose client has given up, and finishes what it has accepted before it ends.

use std::error::Error;
use std::io;
use std::process::ExitCode;
use std::time::Duration;

use collectix::launch::{self, Job};
use collectix::{ErrorKind, Group, ReduceOp, Work};
use collectix_sim::random;
use futures::stream::{self, FuturesUnordered, Stream, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

const TAG: u32 = 0;
const TIMEOUT: Duration = Duration::from_secs(2);
const TIME_PER_ACTIVATION: Duration = Duration::from_millis(1);

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

#[derive(Serialize, Deserialize)]
enum Message {
    Request {
        id: u64,
        activations: Vec<f32>,
    },
    /// Follows the last request down the pipeline.
    Stop,
}

struct Request {
    id: u64,
    len: usize,
    /// How long its client waits for the pipeline to take it.
    patience: Duration,
}

/// Stands in for the clients. Request 1 keeps the pipeline busy for longer than the client of request 2 waits, and
/// before request 3 nothing happens for longer than the timeout.
fn clients() -> impl Stream<Item = Request> {
    stream::iter(0..).then(async |id| {
        let (pause, len, patience) = match id {
            1 => (Duration::ZERO, 1000, Duration::MAX),
            2 => (Duration::ZERO, 10, Duration::from_millis(50)),
            3 => (5 * TIMEOUT / 2, 10, Duration::MAX),
            _ => (Duration::from_millis(random(0..300)), random(1..40) as usize, Duration::MAX),
        };
        sleep(pause).await;
        Request { id, len, patience }
    })
}

/// Returns whether the first stage has taken the request.
async fn admit(mut send: Work<()>, Request { id, patience, .. }: Request) -> collectix::Result<bool> {
    // Racing `&mut send` keeps the send, so that it can then be cancelled. It may have been taken just before that.
    let result = match timeout(patience, &mut send).await {
        Ok(result) => result,
        Err(_) => {
            send.cancel();
            send.await
        }
    };
    match result {
        Err(error) if error.kind() == ErrorKind::Cancelled => println!("request {id} was cancelled"),
        result => return result.map(|()| true),
    }
    Ok(false)
}

/// Returns how many requests have been answered.
async fn front_end(group: &Group, shutdown: impl Future<Output = ()>) -> Outcome<u64> {
    let (mut requests, mut answers) = (Box::pin(clients().take_until(shutdown)), group.value_inbox(TAG));
    let (mut admissions, mut stop) = (FuturesUnordered::new(), None);
    let (mut accepted, mut answered) = (0, 0);
    loop {
        tokio::select! {
            // Without this tokio picks among ready branches at random, and a simulated run would not replay.
            biased;
            request = requests.next(), if stop.is_none() => match request {
                Some(request) => {
                    let message = Message::Request { id: request.id, activations: vec![1.0; request.len] };
                    admissions.push(admit(group.send_value(&message, 1, TAG), request));
                }
                None => stop = Some(group.send_value(&Message::Stop, 1, TAG)),
            },
            Some(is_accepted) = admissions.next() => accepted += u64::from(is_accepted?),
            answer = answers.recv() => match answer.ok_or("the stages have left")??.0 {
                Message::Request { id, activations } => {
                    println!("request {id} was answered with {} × {}", activations.len(), activations[0]);
                    answered += 1;
                }
                Message::Stop => break,
            },
        }
    }
    while let Some(is_accepted) = admissions.next().await {
        accepted += u64::from(is_accepted?);
    }
    stop.ok_or("a stage has stopped unasked")?.await?;
    println!("{accepted} requests were accepted, and {answered} answered");
    Ok(answered)
}

/// Returns how many requests have passed through.
async fn stage(group: &Group) -> Outcome<u64> {
    let (mut inbox, next, mut served) = (group.value_inbox(TAG), (group.rank() + 1) % group.size(), 0);
    while let Some((Message::Request { id, mut activations }, _)) = inbox.recv().await.transpose()? {
        let layer = async {
            sleep(TIME_PER_ACTIVATION * activations.len() as u32).await;
            activations.iter_mut().for_each(|value| *value = 2.0 * *value + group.rank() as f32);
        };
        tokio::select! {
            biased;
            () = layer => served += 1,
            error = group.failed() => return Err(error.into()),
        }
        group.send_value(&Message::Request { id, activations }, next, TAG).await?;
    }
    group.send_value(&Message::Stop, next, TAG).await?;
    Ok(served)
}

/// Catches the signals that ask a service to end, from now on.
#[cfg(unix)]
fn shutdown_signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(windows)]
fn shutdown_signal() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move { _ = interrupt.recv().await })
}

/// One rank's whole program, which returns how many requests it has served. `simulated.rs` runs it in the simulator too.
///
/// Every rank is told to shut down, but only the front end acts on that. The stages go on until its `Stop` reaches them.
pub async fn serve(shutdown: impl Future<Output = ()>) -> Outcome<u64> {
    let group = collectix::init().await?.with_timeout(TIMEOUT).patient();
    let served = match (group.rank(), group.size()) {
        (_, 1) => return Err("a pipeline needs two ranks or more".into()),
        (0, _) => front_end(&group, shutdown).await?,
        _ => stage(&group).await?,
    };
    let [fewest] = group.lane("statistics").all_reduce([served], ReduceOp::Min).await?;
    println!("rank {} has shut down, and every rank has served {fewest} requests", group.rank());
    Ok(served)
}

#[tokio::main(flavor = "current_thread")]
async fn serve_until_signalled() -> Outcome<u64> {
    serve(shutdown_signal()?).await
}

fn main() -> Outcome<ExitCode> {
    if launch::is_rank() {
        return serve_until_signalled().map(|_| ExitCode::SUCCESS);
    }
    let Err(failure) = Job::this_program(3).run() else { return Ok(ExitCode::SUCCESS) };
    eprintln!("service: {failure}");
    Ok(failure.exit_code().into())
}

/// The test runs a copy of itself as the launcher, and that runs three more as the ranks.
#[cfg(unix)]
#[test]
fn it_idles_past_its_timeout_cancels_a_request_and_shuts_down_on_sigterm() {
    use std::io::BufRead;
    use std::process::{Command, Stdio};

    if std::env::var_os("TEST_IS_COPY").is_some() {
        main().unwrap();
        return;
    }
    let mut launcher = Command::new(std::env::current_exe().unwrap());
    launcher
        .args(["it_idles_past", "--nocapture", "--quiet"])
        .env("TEST_IS_COPY", "1")
        .env("COLLECTIX_DUMP_DIR", "off");
    let mut launcher = launcher.stdout(Stdio::piped()).spawn().unwrap();
    let mut output = String::new();
    for line in io::BufReader::new(launcher.stdout.take().unwrap()).lines().map(Result::unwrap) {
        if line.contains("request 5 was answered") {
            assert!(
                Command::new("sh")
                    .args(["-c", &format!("kill {}", launcher.id())])
                    .status()
                    .unwrap()
                    .success()
            );
        }
        output += &(line + "\n");
    }
    launcher.wait().unwrap();

    let answered = output.matches("was answered with").count();
    assert!(output.contains("request 1 was answered with 1000 × 8"), "{output}");
    assert!(
        output.contains("request 2 was cancelled") && !output.contains("request 2 was answered"),
        "{output}"
    );
    assert!(
        output.contains(&format!("{answered} requests were accepted, and {answered} answered")),
        "{output}"
    );
    assert_eq!(output.matches(&format!("every rank has served {answered} requests")).count(), 3, "{output}");
}
