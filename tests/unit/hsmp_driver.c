/* Stands in for the kernel's driver, and takes every id, size and offset from the kernel's own header. */
#include <errno.h>
#include <sys/ioctl.h>

#include <asm/amd_hsmp.h>

#define IDS 256
#define FASTEST 3900
#define SLOWEST 1500

/* Socket 0 is at its best, and socket 1 is held back. Each socket has half of the APIC ids. */
unsigned int power[2] = { 400000, 360000 };
unsigned int boost[IDS] = { [0 ... IDS - 1] = FASTEST };

static unsigned int clip(unsigned int value, unsigned int least, unsigned int most)
{
	return value < least ? least : value > most ? most : value;
}

int answer(unsigned long command, struct hsmp_message *message, unsigned long size, int may_write)
{
	const struct hsmp_msg_desc *form;
	unsigned int id, socket = message->sock_ind;

	if (command != HSMP_IOCTL_CMD || size != sizeof(*message))
		return ENOTTY;
	if (message->msg_id >= HSMP_MSG_ID_MAX || socket > 1)
		return ENOMSG;
	form = &hsmp_msg_desc_table[message->msg_id];
	if (form->type != HSMP_GET && !may_write)
		return EPERM;
	if (message->num_args != form->num_args || message->response_sz != form->response_sz)
		return EINVAL;

	switch (message->msg_id) {
	case HSMP_SET_SOCKET_POWER_LIMIT:
		power[socket] = clip(message->args[0], 100000, 400000);
		return 0;
	case HSMP_GET_SOCKET_POWER_LIMIT:
		message->args[0] = power[socket];
		return 0;
	case HSMP_GET_SOCKET_POWER_LIMIT_MAX:
		message->args[0] = 400000;
		return 0;
	case HSMP_SET_BOOST_LIMIT:
		id = message->args[0] >> 16;
		if (id / (IDS / 2) != socket)
			return EINVAL;
		/* The two threads of a core share a limit. */
		boost[id] = boost[id ^ 1] = clip(message->args[0] & 0xffff, SLOWEST, FASTEST);
		return 0;
	case HSMP_GET_BOOST_LIMIT:
		id = message->args[0];
		if (id / (IDS / 2) != socket)
			return EINVAL;
		message->args[0] = boost[id];
		return 0;
	case HSMP_GET_FCLK_MCLK:
		message->args[0] = socket ? 1200 : 1800;
		message->args[1] = socket ? 1600 : 2400;
		return 0;
	}
	return ENOMSG;
}
