#include "vmm-glue/capture/monitor.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/io.h"
#include "support/proc.h"

#define MESSAGE_LIMIT (16 * MIB)
#define READ_BYTES (16 * KIB)

/* Through a descriptor, since a socket's address has room for only 107 bytes of path. */
int monitor_connect(struct monitor *monitor, const char *path)
{
	CLEANUP(closep) int node = open(path, O_PATH | O_CLOEXEC);
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	const int on = 1;

	*monitor = (struct monitor){ .fd = -1 };
	if (node < 0 || !(monitor->path = strdup(path)))
		return negative_errno();
	snprintf(address.sun_path, sizeof(address.sun_path), "%s", descriptor_link(node).text);
	monitor->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (monitor->fd < 0 ||
	    setsockopt(monitor->fd, SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)) < 0 ||
	    connect(monitor->fd, (struct sockaddr *)&address, sizeof(address)) < 0)
		return negative_errno();
	return 0;
}

int monitor_pair(struct monitor *monitor, const char *name, int *theirs)
{
	const int on = 1;
	int ends[2];

	*monitor = (struct monitor){ .path = strdup(name), .fd = -1 };
	if (!monitor->path || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
		return negative_errno();
	monitor->fd = ends[0];
	*theirs = ends[1];
	return setsockopt(ends[0], SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)) < 0 ? negative_errno()
										 : 0;
}

void monitor_close(struct monitor *monitor)
{
	closep(&monitor->fd);
	free(monitor->path);
	free(monitor->unread.items);
}

int monitor_send(const struct monitor *monitor, const char *request, int fd)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(fd))] = { 0 };
	struct iovec bytes = { (char *)request, strlen(request) };
	struct msghdr message = { .msg_iov = &bytes, .msg_iovlen = 1 };

	if (fd >= 0) {
		const struct cmsghdr header = { .cmsg_len = CMSG_LEN(sizeof(fd)),
						.cmsg_level = SOL_SOCKET,
						.cmsg_type = SCM_RIGHTS };

		memcpy(control, &header, sizeof(header));
		memcpy(control + CMSG_LEN(0), &fd, sizeof(fd));
		message.msg_control = control;
		message.msg_controllen = sizeof(control);
	}
	/* A request is far smaller than the socket's buffer, so it goes whole or not at all. */
	return sendmsg(monitor->fd, &message, MSG_NOSIGNAL) < 0 ? negative_errno() : 0;
}

uint64_t monitor_deadline(unsigned seconds)
{
	return now_ns() + seconds * UINT64_C(1000000000);
}

static int await_input(int fd, uint64_t deadline)
{
	for (uint64_t now = now_ns(); now < deadline; now = now_ns()) {
		struct pollfd input = { .fd = fd, .events = POLLIN };
		int ready = poll(&input, 1, (int)MIN((deadline - now) / 1000000 + 1, INT_MAX));

		if (ready > 0)
			return 0;
		if (ready < 0 && errno != EINTR)
			return negative_errno();
	}
	return -ETIMEDOUT;
}

/*
 * The sender's credentials name the VMM itself, where the socket's peer would be whichever manager
 * made the socket for it.
 */
int monitor_receive(struct monitor *monitor, uint64_t deadline)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct ucred))];
	struct iovec room = { .iov_len = READ_BYTES };
	struct msghdr message = { .msg_iov = &room,
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = sizeof(control) };
	const struct cmsghdr *header;
	ssize_t got;
	int ret = await_input(monitor->fd, monitor->is_patient ? UINT64_MAX : deadline);

	if (ret < 0)
		return ret;
	if (monitor->unread.count > MESSAGE_LIMIT)
		return -EMSGSIZE;
	if (array_reserve(&monitor->unread, READ_BYTES + 1) < 0)
		return -ENOMEM;
	room.iov_base = monitor->unread.items + monitor->unread.count;
	got = recvmsg(monitor->fd, &message, MSG_CMSG_CLOEXEC);
	if (got <= 0)
		return got == 0 ? -ECONNRESET : negative_errno();
	monitor->unread.count += (size_t)got;
	monitor->unread.items[monitor->unread.count] = '\0';

	header = CMSG_FIRSTHDR(&message);
	if (header && header->cmsg_type == SCM_CREDENTIALS)
		memcpy(&monitor->pid, CMSG_DATA(header) + offsetof(struct ucred, pid),
		       sizeof(pid_t));
	return 0;
}

void monitor_consume(struct monitor *monitor, size_t len)
{
	monitor->unread.count -= len;
	memmove(monitor->unread.items, monitor->unread.items + len, monitor->unread.count + 1);
}
