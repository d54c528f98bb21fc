<domain type='kvm'>
  <name>guest-1</name>
  <memory unit='KiB'>4194304</memory>
  <currentMemory unit='KiB'>4194304</currentMemory>
  <memoryBacking>
    <nosharepages/>
  </memoryBacking>
  <vcpu placement='static'>182</vcpu>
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
    <vcpupin vcpu='90' cpuset='104'/>
    <vcpupin vcpu='91' cpuset='296'/>
    <vcpupin vcpu='92' cpuset='105'/>
    <vcpupin vcpu='93' cpuset='297'/>
    <vcpupin vcpu='94' cpuset='106'/>
    <vcpupin vcpu='95' cpuset='298'/>
    <vcpupin vcpu='96' cpuset='107'/>
    <vcpupin vcpu='97' cpuset='299'/>
    <vcpupin vcpu='98' cpuset='108'/>
    <vcpupin vcpu='99' cpuset='300'/>
    <vcpupin vcpu='100' cpuset='109'/>
    <vcpupin vcpu='101' cpuset='301'/>
    <vcpupin vcpu='102' cpuset='110'/>
    <vcpupin vcpu='103' cpuset='302'/>
    <vcpupin vcpu='104' cpuset='111'/>
    <vcpupin vcpu='105' cpuset='303'/>
    <vcpupin vcpu='106' cpuset='112'/>
    <vcpupin vcpu='107' cpuset='304'/>
    <vcpupin vcpu='108' cpuset='113'/>
    <vcpupin vcpu='109' cpuset='305'/>
    <vcpupin vcpu='110' cpuset='114'/>
    <vcpupin vcpu='111' cpuset='306'/>
    <vcpupin vcpu='112' cpuset='115'/>
    <vcpupin vcpu='113' cpuset='307'/>
    <vcpupin vcpu='114' cpuset='116'/>
    <vcpupin vcpu='115' cpuset='308'/>
    <vcpupin vcpu='116' cpuset='117'/>
    <vcpupin vcpu='117' cpuset='309'/>
    <vcpupin vcpu='118' cpuset='118'/>
    <vcpupin vcpu='119' cpuset='310'/>
    <vcpupin vcpu='120' cpuset='119'/>
    <vcpupin vcpu='121' cpuset='311'/>
    <vcpupin vcpu='122' cpuset='120'/>
    <vcpupin vcpu='123' cpuset='312'/>
    <vcpupin vcpu='124' cpuset='121'/>
    <vcpupin vcpu='125' cpuset='313'/>
    <vcpupin vcpu='126' cpuset='122'/>
    <vcpupin vcpu='127' cpuset='314'/>
    <vcpupin vcpu='128' cpuset='123'/>
    <vcpupin vcpu='129' cpuset='315'/>
    <vcpupin vcpu='130' cpuset='124'/>
    <vcpupin vcpu='131' cpuset='316'/>
    <vcpupin vcpu='132' cpuset='125'/>
    <vcpupin vcpu='133' cpuset='317'/>
    <vcpupin vcpu='134' cpuset='126'/>
    <vcpupin vcpu='135' cpuset='318'/>
    <vcpupin vcpu='136' cpuset='127'/>
    <vcpupin vcpu='137' cpuset='319'/>
    <vcpupin vcpu='138' cpuset='128'/>
    <vcpupin vcpu='139' cpuset='320'/>
    <vcpupin vcpu='140' cpuset='129'/>
    <vcpupin vcpu='141' cpuset='321'/>
    <vcpupin vcpu='142' cpuset='130'/>
    <vcpupin vcpu='143' cpuset='322'/>
    <vcpupin vcpu='144' cpuset='131'/>
    <vcpupin vcpu='145' cpuset='323'/>
    <vcpupin vcpu='146' cpuset='132'/>
    <vcpupin vcpu='147' cpuset='324'/>
    <vcpupin vcpu='148' cpuset='133'/>
    <vcpupin vcpu='149' cpuset='325'/>
    <vcpupin vcpu='150' cpuset='134'/>
    <vcpupin vcpu='151' cpuset='326'/>
    <vcpupin vcpu='152' cpuset='135'/>
    <vcpupin vcpu='153' cpuset='327'/>
    <vcpupin vcpu='154' cpuset='136'/>
    <vcpupin vcpu='155' cpuset='328'/>
    <vcpupin vcpu='156' cpuset='137'/>
    <vcpupin vcpu='157' cpuset='329'/>
    <vcpupin vcpu='158' cpuset='138'/>
    <vcpupin vcpu='159' cpuset='330'/>
    <vcpupin vcpu='160' cpuset='139'/>
    <vcpupin vcpu='161' cpuset='331'/>
    <vcpupin vcpu='162' cpuset='140'/>
    <vcpupin vcpu='163' cpuset='332'/>
    <vcpupin vcpu='164' cpuset='141'/>
    <vcpupin vcpu='165' cpuset='333'/>
    <vcpupin vcpu='166' cpuset='142'/>
    <vcpupin vcpu='167' cpuset='334'/>
    <vcpupin vcpu='168' cpuset='143'/>
    <vcpupin vcpu='169' cpuset='335'/>
    <vcpupin vcpu='170' cpuset='144'/>
    <vcpupin vcpu='171' cpuset='336'/>
    <vcpupin vcpu='172' cpuset='145'/>
    <vcpupin vcpu='173' cpuset='337'/>
    <vcpupin vcpu='174' cpuset='146'/>
    <vcpupin vcpu='175' cpuset='338'/>
    <vcpupin vcpu='176' cpuset='147'/>
    <vcpupin vcpu='177' cpuset='339'/>
    <vcpupin vcpu='178' cpuset='148'/>
    <vcpupin vcpu='179' cpuset='340'/>
    <vcpupin vcpu='180' cpuset='149'/>
    <vcpupin vcpu='181' cpuset='341'/>
    <emulatorpin cpuset='0-7,96-103,192-199,288-295'/>
    <iothreadpin iothread='1' cpuset='0-7,96-103,192-199,288-295'/>
  </cputune>
  <numatune>
    <memory mode='strict' nodeset='0-1'/>
    <memnode cellid='0' mode='strict' nodeset='0'/>
    <memnode cellid='1' mode='strict' nodeset='1'/>
  </numatune>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
  </os>
  <features>
    <acpi/>
    <apic/>
  </features>
  <cpu mode='host-passthrough' check='none'>
    <topology sockets='91' dies='1' cores='1' threads='2'/>
    <cache level='3' mode='emulate'/>
    <maxphysaddr mode='passthrough'/>
    <feature policy='require' name='topoext'/>
    <numa>
      <cell id='0' cpus='0-89' memory='2097152' unit='KiB'>
        <distances>
          <sibling id='0' value='10'/>
          <sibling id='1' value='32'/>
        </distances>
      </cell>
      <cell id='1' cpus='90-181' memory='2097152' unit='KiB'>
        <distances>
          <sibling id='0' value='32'/>
          <sibling id='1' value='10'/>
        </distances>
      </cell>
    </numa>
  </cpu>
  <clock offset='utc'/>
  <devices>
    <console type='pty'/>
    <memballoon model='none'/>
  </devices>
</domain>
