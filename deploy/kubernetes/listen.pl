# Runs nginx with a listening socket on which a vanished client is noticed in about a minute.
# Usage: perl listen.pl PORT nginx ARGUMENTS. Perl is part of the nginx image.
#
# Linux gives up on a peer after 15 unanswered tries, which it spreads over a quarter of an hour.
# TCP_RTO_MAX_MS caps the wait between them. A client that is only busy still answers, and stays.
# nginx has no setting for it, but takes over the sockets that the variable NGINX lists.
use strict;
use warnings;
use Socket;

use constant { TCP_RTO_MAX_MS => 44, LONGEST_WAIT_MS => 4000 };

my ($port, @command) = @ARGV;
$^F = 1024;    # keeps descriptors up to this number open across exec
socket(my $listener, AF_INET, SOCK_STREAM | Socket::SOCK_NONBLOCK, 0) or die "socket: $!";
setsockopt($listener, SOL_SOCKET, SO_REUSEADDR, 1) or die "SO_REUSEADDR: $!";
setsockopt($listener, Socket::IPPROTO_TCP, TCP_RTO_MAX_MS, LONGEST_WAIT_MS)
    or warn "Before Linux 6.15, a vanished client takes about 15 minutes to be noticed.\n";
bind($listener, pack_sockaddr_in($port, INADDR_ANY)) or die "bind: $!";
listen($listener, SOMAXCONN) or die "listen: $!";
$ENV{NGINX} = fileno($listener) . ";";
exec(@command) or die "exec: $!";
