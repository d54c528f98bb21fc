<domain type='kvm'>
  <name>guest-1</name>
  <memory unit='KiB'>4194304</memory>
  <currentMemory unit='KiB'>4194304</currentMemory>
  <memoryBacking>
    <nosharepages/>
  </memoryBacking>
  <vcpu placement='static'>100</vcpu>
  <iothreads>1</iothreads>
  <cputune>
    <vcpupin vcpu='0' cpuset='8'/>
    <vcpupin vcpu='1' cpuset='200'/>
    <vcpupin vcpu='2' cpuset='9'/>
    <vcpupin vcpu='3' cpuset='201'/>
    <vcpupin vcpu='4' cpuset='10'/>
    <vcpupin vcpu='5' cpuset='202'/>
    <vcpupin vcpu='6' cpuset='11'/>
    <vcpupin vcpu='7' cpuset='203'/>
    <vcpupin vcpu='8' cpuset='12'/>
    <vcpupin vcpu='9' cpuset='204'/>
    <vcpupin vcpu='10' cpuset='13'/>
    <vcpupin vcpu='11' cpuset='205'/>
    <vcpupin vcpu='12' cpuset='14'/>
    <vcpupin vcpu='13' cpuset='206'/>
    <vcpupin vcpu='14' cpuset='15'/>
    <vcpupin vcpu='15' cpuset='207'/>
    <vcpupin vcpu='16' cpuset='16'/>
    <vcpupin vcpu='17' cpuset='208'/>
    <vcpupin vcpu='18' cpuset='17'/>
    <vcpupin vcpu='19' cpuset='209'/>
    <vcpupin vcpu='20' cpuset='18'/>
    <vcpupin vcpu='21' cpuset='210'/>
    <vcpupin vcpu='22' cpuset='19'/>
    <vcpupin vcpu='23' cpuset='211'/>
    <vcpupin vcpu='24' cpuset='20'/>
    <vcpupin vcpu='25' cpuset='212'/>
    <vcpupin vcpu='26' cpuset='21'/>
    <vcpupin vcpu='27' cpuset='213'/>
    <vcpupin vcpu='28' cpuset='22'/>
    <vcpupin vcpu='29' cpuset='214'/>
    <vcpupin vcpu='30' cpuset='23'/>
    <vcpupin vcpu='31' cpuset='215'/>
    <vcpupin vcpu='32' cpuset='24'/>
    <vcpupin vcpu='33' cpuset='216'/>
    <vcpupin vcpu='34' cpuset='25'/>
    <vcpupin vcpu='35' cpuset='217'/>
    <vcpupin vcpu='36' cpuset='26'/>
    <vcpupin vcpu='37' cpuset='218'/>
    <vcpupin vcpu='38' cpuset='27'/>
    <vcpupin vcpu='39' cpuset='219'/>
    <vcpupin vcpu='40' cpuset='28'/>
    <vcpupin vcpu='41' cpuset='220'/>
    <vcpupin vcpu='42' cpuset='29'/>
    <vcpupin vcpu='43' cpuset='221'/>
    <vcpupin vcpu='44' cpuset='30'/>
    <vcpupin vcpu='45' cpuset='222'/>
    <vcpupin vcpu='46' cpuset='31'/>
    <vcpupin vcpu='47' cpuset='223'/>
    <vcpupin vcpu='48' cpuset='32'/>
    <vcpupin vcpu='49' cpuset='224'/>
    <vcpupin vcpu='50' cpuset='33'/>
    <vcpupin vcpu='51' cpuset='225'/>
    <vcpupin vcpu='52' cpuset='34'/>
    <vcpupin vcpu='53' cpuset='226'/>
    <vcpupin vcpu='54' cpuset='35'/>
    <vcpupin vcpu='55' cpuset='227'/>
    <vcpupin vcpu='56' cpuset='36'/>
    <vcpupin vcpu='57' cpuset='228'/>
    <vcpupin vcpu='58' cpuset='37'/>
    <vcpupin vcpu='59' cpuset='229'/>
    <vcpupin vcpu='60' cpuset='38'/>
    <vcpupin vcpu='61' cpuset='230'/>
    <vcpupin vcpu='62' cpuset='39'/>
    <vcpupin vcpu='63' cpuset='231'/>
    <vcpupin vcpu='64' cpuset='40'/>
    <vcpupin vcpu='65' cpuset='232'/>
    <vcpupin vcpu='66' cpuset='41'/>
    <vcpupin vcpu='67' cpuset='233'/>
    <vcpupin vcpu='68' cpuset='42'/>
    <vcpupin vcpu='69' cpuset='234'/>
    <vcpupin vcpu='70' cpuset='43'/>
    <vcpupin vcpu='71' cpuset='235'/>
    <vcpupin vcpu='72' cpuset='44'/>
    <vcpupin vcpu='73' cpuset='236'/>
    <vcpupin vcpu='74' cpuset='45'/>
    <vcpupin vcpu='75' cpuset='237'/>
    <vcpupin vcpu='76' cpuset='46'/>
    <vcpupin vcpu='77' cpuset='238'/>
    <vcpupin vcpu='78' cpuset='47'/>
    <vcpupin vcpu='79' cpuset='239'/>
    <vcpupin vcpu='80' cpuset='48'/>
    <vcpupin vcpu='81' cpuset='240'/>
    <vcpupin vcpu='82' cpuset='49'/>
    <vcpupin vcpu='83' cpuset='241'/>
    <vcpupin vcpu='84' cpuset='50'/>
    <vcpupin vcpu='85' cpuset='242'/>
    <vcpupin vcpu='86' cpuset='51'/>
    <vcpupin vcpu='87' cpuset='243'/>
    <vcpupin vcpu='88' cpuset='52'/>
    <vcpupin vcpu='89' cpuset='244'/>
    <vcpupin vcpu='90' cpuset='53'/>
    <vcpupin vcpu='91' cpuset='245'/>
    <vcpupin vcpu='92' cpuset='54'/>
    <vcpupin vcpu='93' cpuset='246'/>
    <vcpupin vcpu='94' cpuset='55'/>
    <vcpupin vcpu='95' cpuset='247'/>
    <vcpupin vcpu='96' cpuset='56'/>
    <vcpupin vcpu='97' cpuset='248'/>
    <vcpupin vcpu='98' cpuset='57'/>
    <vcpupin vcpu='99' cpuset='249'/>
    <emulatorpin cpuset='0-7,192-199'/>
    <iothreadpin iothread='1' cpuset='0-7,192-199'/>
  </cputune>
  <numatune>
    <memory mode='strict' nodeset='0'/>
  </numatune>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
  </os>
  <features>
    <acpi/>
    <apic/>
  </features>
  <cpu mode='host-passthrough' check='none'>
    <topology sockets='1' dies='25' cores='2' threads='2'/>
    <cache level='3' mode='emulate'/>
    <maxphysaddr mode='passthrough'/>
    <feature policy='require' name='topoext'/>
  </cpu>
  <clock offset='utc'/>
  <devices>
    <console type='pty'/>
    <memballoon model='none'/>
  </devices>
</domain>
