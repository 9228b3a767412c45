//! Trains on several processes, each of which serves its metrics for Prometheus on a loopback port.
//!
//! ```text
//! cargo run --release --example prometheus -- --port 9400
//! curl http://127.0.0.1:9400/metrics
//! ```
//!
//! collectix reports to the `metrics` crate, so all that it takes is a recorder, installed before `init`.

use std::error::Error;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use clap::Parser;
use collectix::launch::{self, Job};
use collectix_examples::corpus::Corpus;
use collectix_examples::model::Model;
use collectix_examples::trainer::Trainer;
use collectix_train::Options;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

const BATCH: usize = 128;
const REQUEST_LIMIT: u64 = 16 << 10;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);

/// Train a language model on several processes, and serve each one's metrics.
#[derive(Parser)]
#[command(name = "prometheus")]
struct Args {
    /// How many ranks to start. Ignored under a launcher, which has started them
    #[arg(short = 'n', long, value_name = "N", default_value = "2")]
    ranks: NonZeroUsize,
    /// The port of rank 0, which those of the others follow [default: any that are free]
    #[arg(long)]
    port: Option<u16>,
    /// How many steps to take
    #[arg(long, value_name = "N", default_value = "100000")]
    steps: u32,
}

fn main() -> ExitCode {
    let Err(error) = run(&Args::parse()) else { return ExitCode::SUCCESS };
    eprintln!("prometheus: {error}");
    error.downcast_ref::<launch::Failure>().map_or(ExitCode::FAILURE, |failure| failure.exit_code().into())
}

fn run(args: &Args) -> Result<(), Box<dyn Error>> {
    if launch::is_rank() { train(args) } else { Ok(Job::this_program(args.ranks.get()).run()?) }
}

#[tokio::main(flavor = "current_thread")]
async fn train(args: &Args) -> Result<(), Box<dyn Error>> {
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let group = collectix::init().await?;

    let port = args.port.map_or(0, |first| usize::from(first) + group.rank());
    let port = u16::try_from(port).map_err(|_| format!("there is no port {port}"))?;
    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_err(|error| format!("port {port}: {error}"))?;
    writeln!(io::stdout(), "serving http://{}/metrics", listener.local_addr()?)?;
    let served = metrics.clone();
    thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = answer(client, &served)));

    let corpus = Corpus::built_in();
    let model = Model::new(corpus.alphabet().len(), 0);
    let mut trainer = Trainer::start(&group, model, &corpus, BATCH, Options::new()).await?;
    for _ in 0..args.steps {
        trainer.step().await?;
        // Samples pile up until this folds them into their histograms.
        metrics.run_upkeep();
    }
    Ok(())
}

/// Answers any request with the metrics. The exporter's `http-listener` feature has a whole server.
fn answer(mut client: TcpStream, metrics: &PrometheusHandle) -> io::Result<()> {
    client.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    // Closing with the request unread would reset the connection.
    for line in BufReader::new((&client).take(REQUEST_LIMIT)).lines() {
        if line?.is_empty() {
            break;
        }
    }
    let body = metrics.render();
    let head = "HTTP/1.1 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\nConnection: close";
    write!(client, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}
