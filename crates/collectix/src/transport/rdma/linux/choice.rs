//! Chooses among devices, ports and GIDs, and says why a user's choice cannot be met.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr};

use super::super::settings::Wish;
use crate::platform::verbs::{Gid, GidKind, Port};

pub(super) fn require_device(wish: &Wish, names: &[&str]) -> Result<(), String> {
    match &wish.device {
        _ if names.is_empty() => Err("there is no RDMA device".to_owned()),
        Some(wanted) if !names.contains(&wanted.as_str()) => {
            Err(format!("COLLECTIX_RDMA_DEVICE={wanted} is not among the devices: {}", names.join(", ")))
        }
        _ => Ok(()),
    }
}

/// The ports of a device that may be used.
pub(super) fn ports(wish: &Wish, mut ports: Vec<Port>) -> Result<Vec<Port>, String> {
    let count = ports.len();
    ports.retain(|port| port.is_active && wish.port.is_none_or(|wanted| wanted.get() == port.number));
    match wish.port {
        _ if !ports.is_empty() => Ok(ports),
        Some(wanted) if usize::from(wanted.get()) > count => {
            Err(format!("COLLECTIX_RDMA_PORT={wanted} is beyond its last port, which is {count}"))
        }
        Some(wanted) => Err(format!("port {wanted} is not active")),
        None => Err("no port is active".to_owned()),
    }
}

/// The lowest is the best: the fastest port, and InfiniBand before RoCE.
pub(super) fn preference(port: &Port) -> impl Ord + use<> {
    (Reverse(port.megabits_per_second), port.is_ethernet)
}

/// Prefers an address that routers pass on: RoCE v2 over IPv4, then over IPv6.
pub(super) fn gid(wish: &Wish, gids: &[Gid]) -> Result<Gid, String> {
    let Some(wanted) = wish.gid else {
        let rank = |gid: &&Gid| match (gid.kind, ip(gid)) {
            (GidKind::InfiniBand, _) => (false, false, false),
            (kind, IpAddr::V4(address)) => (kind == GidKind::RoceV1, address.is_link_local(), false),
            (kind, IpAddr::V6(address)) => (kind == GidKind::RoceV1, address.is_unicast_link_local(), true),
        };
        return gids.iter().min_by_key(rank).copied().ok_or_else(|| "it has no GID".to_owned());
    };
    gids.iter().find(|gid| gid.index == wanted).copied().ok_or_else(|| {
        let listed = Vec::from_iter(gids.iter().map(describe)).join(", ");
        format!("COLLECTIX_RDMA_GID={wanted} is not among its GIDs: {listed}")
    })
}

pub(super) fn describe(gid: &Gid) -> String {
    let kind = match gid.kind {
        GidKind::InfiniBand => "InfiniBand",
        GidKind::RoceV1 => "RoCE v1",
        GidKind::RoceV2 => "RoCE v2",
    };
    format!("GID {} ({kind}, {})", gid.index, ip(gid))
}

fn ip(gid: &Gid) -> IpAddr {
    Ipv6Addr::from(gid.address).to_canonical()
}

#[cfg(test)]
mod tests {
    use std::num::NonZero;

    use super::GidKind::*;
    use super::*;

    fn table(entries: &[(GidKind, &str)]) -> Vec<Gid> {
        let entry = |(index, &(kind, text)): (u8, &(GidKind, &str))| Gid {
            index,
            kind,
            address: text.parse::<Ipv6Addr>().unwrap().octets(),
        };
        (0..).zip(entries).map(entry).collect()
    }

    #[test]
    fn the_gid_that_travels_furthest_is_chosen() {
        let mut gids = table(&[
            (RoceV1, "fe80::1"),
            (RoceV2, "fe80::1"),
            (RoceV1, "::ffff:10.0.0.1"),
            (RoceV2, "::ffff:169.254.0.1"),
            (RoceV2, "fd00::1"),
            (RoceV2, "::ffff:10.0.0.1"),
        ]);
        for best in [5, 4, 3, 1, 2, 0] {
            assert_eq!(gid(&Wish::default(), &gids).unwrap().index, best);
            gids.retain(|gid| gid.index != best);
        }
        assert_eq!(gid(&Wish::default(), &gids).unwrap_err(), "it has no GID");
        let subnets = table(&[(InfiniBand, "fe80::2"), (InfiniBand, "fec0::2")]);
        assert_eq!(gid(&Wish::default(), &subnets).unwrap().index, 0);
    }

    #[test]
    fn a_chosen_gid_is_taken_or_the_others_are_listed() {
        let gids = table(&[(RoceV1, "fe80::1"), (RoceV2, "::ffff:10.0.0.1")]);
        let choose = |index| gid(&Wish { gid: Some(index), ..Wish::default() }, &gids);
        assert_eq!(choose(0), Ok(gids[0]));
        assert_eq!(
            choose(7).unwrap_err(),
            "COLLECTIX_RDMA_GID=7 is not among its GIDs: GID 0 (RoCE v1, fe80::1), GID 1 (RoCE v2, 10.0.0.1)"
        );
    }

    #[test]
    fn only_active_ports_are_used_and_the_fastest_first() {
        let port = |number, is_active, is_ethernet, megabits_per_second| Port {
            number,
            is_active,
            is_ethernet,
            megabits_per_second,
            ..Port::default()
        };
        let all = [
            port(1, false, false, 400),
            port(2, true, false, 25),
            port(3, true, true, 100),
            port(4, true, false, 100),
        ];
        let choose = |wanted| {
            let mut ports = ports(&Wish { port: NonZero::new(wanted), ..Wish::default() }, all.to_vec())?;
            ports.sort_by_key(preference);
            Ok::<_, String>(Vec::from_iter(ports.iter().map(|port| port.number)))
        };
        assert_eq!((choose(0), choose(2)), (Ok(vec![4, 3, 2]), Ok(vec![2])));
        assert_eq!(choose(1).unwrap_err(), "port 1 is not active");
        assert!(choose(5).unwrap_err().starts_with("COLLECTIX_RDMA_PORT=5"));
    }

    #[test]
    fn an_unknown_device_is_named_beside_those_that_exist() {
        let wish = Wish { device: Some("mlx5_9".to_owned()), ..Wish::default() };
        assert!(require_device(&wish, &["mlx5_0", "mlx5_1"]).unwrap_err().ends_with("mlx5_0, mlx5_1"));
        assert_eq!(require_device(&wish, &["mlx5_9"]), Ok(()));
    }
}
